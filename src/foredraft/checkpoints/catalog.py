"""The models that have been downloaded, to the hub's cache or by Ollama, and the short names that stand for them."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from foredraft.checkpoints import hub
from foredraft.checkpoints.files import ADAPTER_CONFIG, CONFIG, first_parts, gguf_models, gguf_parts, is_gguf
from foredraft.checkpoints.gguf.choice import tag_of
from foredraft.checkpoints.ollama import ollama_models
from foredraft.errors import ForedraftError


@dataclass(frozen=True, kw_only=True)
class Downloaded:
    name: str
    """What to give as the model."""
    files: list[Path]
    """In the hub's cache these are mostly links."""
    repository: Path | None = None
    """The folder in the hub's cache that holds those files."""

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in {path.resolve() for path in self.files})


def downloaded_models() -> list[Downloaded]:
    models = [model for name, folder in hub.cached_repositories() for model in _models_of(name, folder)]
    for model in ollama_models():
        with suppress(ForedraftError):
            models.append(Downloaded(name=model.name, files=[model.weights()]))
    return models


def full_name(short: str, names: Collection[str]) -> str | None:
    """The one of `names` that is meant. Its owner and its tag may be left out, and case does not matter."""
    if short in names:
        return short
    wanted = short.lower().removesuffix(":latest")
    for forms in (_whole_forms, _short_forms):
        found = [name for name in names if wanted in forms(name.lower())]
        if len(repositories := {name.partition(":")[0] for name in found}) == 1 and len(found) > 1:
            usual = hub.cached_gguf(repository := repositories.pop(), None)
            found = [name for name in found if usual and name == f"{repository}:{tag_of(usual)}"] or found
        if len(found) > 1:
            raise ForedraftError(f"{short!r:.200} could be {' or '.join(found)}; give one of those.")
        if found:
            return found[0]
    return None


def suggestion(name: str, names: Collection[str]) -> str:
    """A question that offers the names which are nearly this one, or nothing."""
    by_form = {form: each for each in names for form in _short_forms(each.lower()) | _whole_forms(each.lower())}
    wanted = name[:200].lower()
    near = difflib.get_close_matches(wanted, by_form, cutoff=0.7) or [form for form in by_form if wanted in form][:6]
    return f" Did you mean {' or '.join(dict.fromkeys(by_form[form] for form in near))}?" if near else ""


def _whole_forms(name: str) -> set[str]:
    return {name.removesuffix(":latest"), f"hf.co/{name}"}


def _short_forms(name: str) -> set[str]:
    last = name.rpartition("/")[2]
    return {last, last.partition(":")[0].removesuffix(".gguf"), name.partition(":")[0], "/".join(name.split("/")[:2])}


def _models_of(name: str, repository: Path) -> Iterator[Downloaded]:
    by_name = hub.snapshot_files(repository)
    for file in first_parts(by_name):
        is_tagged = tag_of(file) and hub.cached_gguf(name, tag_of(file)) == file
        yield Downloaded(
            name=f"{name}:{tag_of(file)}" if is_tagged else f"{name}/{file}",
            files=[path for part in gguf_parts(file) for path in by_name.get(part, ())],
            repository=repository,
        )
    if not gguf_models(by_name) and by_name.keys() & {CONFIG, ADAPTER_CONFIG}:
        files = [path for file, paths in by_name.items() if not is_gguf(file) for path in paths]
        yield Downloaded(name=name, files=files, repository=repository)
