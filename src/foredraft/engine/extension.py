"""The engine's side of `Drafter.extend_pass`: it reserves cache slots for a drafter's extra rows, and runs them."""

from collections.abc import Sequence

from foredraft.cache.pages import PagePool
from foredraft.drafters.base import PassExtension, PassSequence
from foredraft.engine.guard import Guard
from foredraft.engine.request import Request
from foredraft.engine.verify import TargetPass
from foredraft.ops.logits import Logits


class GuardedExtension:
    """Wraps a `PassExtension` so that, if it raises, the target's pass runs without it."""

    def __init__(self, extension: PassExtension, guard: Guard) -> None:
        self._extension = extension
        self._guard = guard
        self._extended: set[Request] = set()

    def extra_seconds(self, rows: int) -> float:
        return self._guard.call(self._extension.extra_seconds, rows) or 0.0

    def run(self, target_pass: TargetPass, pool: PagePool) -> Sequence[Logits] | None:
        """The results of the extended pass, or None if the caller must run the ordinary one.

        That is safe even after a partial run, since a pass only overwrites the cache slots of its own rows.
        """
        return self._guard.call(self._run, target_pass, pool)

    def commit(self, request: Request, accepted: Sequence[int]) -> None:
        if request in self._extended:
            self._guard.call(self._extension.commit, request.context, len(request.tokens), [0, *accepted][-1])

    def _run(self, target_pass: TargetPass, pool: PagePool) -> Sequence[Logits] | None:
        extension, sequences = self._extension, {}
        for request, paths in target_pass.paths.items():
            length, draft_tokens = len(request.tokens), len(paths) - 1
            wanted = request.context in extension.contexts
            if wanted and pool.grow(request.table, length + draft_tokens + extension.extra_slots(draft_tokens)):
                sequences[request] = PassSequence(request.context, request.table.pages, length, paths)
        if not sequences:
            return None
        results = extension.run(target_pass.rows, list(sequences.values()))
        self._extended = set(sequences)
        return results
