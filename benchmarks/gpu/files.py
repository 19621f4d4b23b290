"""The model files. Together they take 70 GB, so each is on the disk only around the cases that read it."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu import drafters
from benchmarks.gpu.sizes import Sizes
from benchmarks.random_gguf import RandomGguf
from foredraft.errors import ForedraftError

FORMATS = ("Q4_K_M", "BF16")
DRAFT_ACCURACY = 0.8


def gguf_name(model: str, format: str) -> str:
    return f"{model}-{format}.gguf"


DRAFT_MODEL = gguf_name("qwen3-0.6b", "BF16")


class ModelFolder:
    """A folder that belongs to the benchmark. Its contents are deleted as soon as no case needs them."""

    def __init__(self, path: Path, sizes: Sizes) -> None:
        self.path = path
        target = sizes.models["qwen3-8b"]
        self._recipes = {
            **{
                gguf_name(name, each): RandomGguf(model, each)
                for name, model in sizes.models.items()
                for each in FORMATS
            },
            DRAFT_MODEL: RandomGguf(sizes.models["qwen3-0.6b"], "BF16", DRAFT_ACCURACY),
            "dflash": drafters.dflash(target),
            "flexdraft": drafters.flexdraft(target),
            "eagle3": drafters.eagle3(target),
        }
        self._written: set[str] = set()

    def provide(self, needed: Sequence[str], later: Sequence[str]) -> None:
        """Write the `needed` files, and delete all but those and the ones that are needed `later`.

        Files are written much faster side by side, so the next ones are written too, into half of the remaining room.
        """
        self._written &= {*needed, *later}
        self._delete_the_rest()
        if not (missing := [name for name in needed if name not in self._written]):
            return
        size, free = sum(self._recipes[name].nbytes for name in missing), shutil.disk_usage(self.path).free
        if size > free:
            raise ForedraftError(
                f"Its files need {size / 1e9:.1f} GB of disk and {free / 1e9:.1f} GB is free; give another --out."
            )
        room = (free - size) / 2
        for name in dict.fromkeys(later):
            if name not in (*self._written, *missing) and (room := room - self._recipes[name].nbytes) >= 0:
                missing.append(name)
        with ThreadPoolExecutor() as threads:
            writes = {name: threads.submit(self._write, name) for name in missing}
        for name in writes.keys() & needed:  # A later file that failed is tried again in its turn.
            writes[name].result()

    def _write(self, name: str) -> None:
        self._recipes[name].write(self.path / name)
        self._written.add(name)

    def _delete_the_rest(self) -> None:
        self.path.mkdir(exist_ok=True)
        for path in self.path.iterdir():
            if path.name not in self._written:
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)
