"""The models that a server with several may be asked for. A request chooses among them, and can name nothing else."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from foredraft.checkpoints.catalog import downloaded_models, full_name, suggestion
from foredraft.errors import ForedraftError
from foredraft.server.errors import ApiError
from foredraft.server.listing import Listed
from foredraft.server.pool import Pool
from foredraft.server.protocols.fields import Json


class Shelf:
    """Implements `Listing`."""

    def __init__(self, pool: Pool, names: Sequence[str], *, with_downloads: bool) -> None:
        """`with_downloads` adds every model on disk, which may change while the server runs."""
        self._pool, self._names, self._with_downloads = pool, names, with_downloads
        self._cards: dict[str, tuple[object, Json | None]] = {}
        self._describing = asyncio.Lock()

    async def find(self, asked: str) -> str:
        if self._pool.is_wanted(asked):
            return asked
        names = list(await asyncio.to_thread(self._stamps))
        if not asked:
            raise ApiError(400, "This server has several models; name one that /v1/models lists.", param="model")
        try:
            name = full_name(asked, names)
        except ForedraftError as error:
            raise ApiError(400, str(error), param="model") from None
        if name is None:
            remedy = "get it with `foredraft pull`" if self._with_downloads else "start the server with it"
            message = f"There is no model {asked!r:.200}; {remedy}, or ask for one that /v1/models lists."
            raise ApiError(404, message + suggestion(asked, names), param="model", code="model_not_found")
        return name

    async def models(self) -> list[Listed]:
        """Those that can run. Each is described again only when its files have changed."""
        async with self._describing:
            stamps = await asyncio.to_thread(self._stamps)
            if new := [name for name, stamp in stamps.items() if self._cards.get(name, [None])[0] != stamp]:
                cards = await self._pool.describe(new)
                self._cards |= {name: (stamps[name], cards.get(name)) for name in new}
        listed = {name: Listed(name, card) for name in stamps if (card := self._cards[name][1])}
        for slot, worker in self._pool.loaded.items():
            if slot.name in listed and self._pool.is_wanted(slot.name):
                loaded = {"facts": worker.facts, "planned_bytes": worker.planned_bytes, "expires": slot.expires}
                listed[slot.name] = listed[slot.name]._replace(**loaded)  # type: ignore[arg-type]
        return list(listed.values())

    def _stamps(self) -> dict[str, object]:
        stamps: dict[str, object] = dict.fromkeys(self._names, ())
        for model in downloaded_models() if self._with_downloads else ():
            with suppress(FileNotFoundError):
                stamps[model.name] = [(path, path.stat().st_mtime_ns) for path in model.files]
        return stamps
