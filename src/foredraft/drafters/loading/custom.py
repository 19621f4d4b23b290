"""Finds and builds a drafter class that is defined outside the package."""

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from foredraft.drafters.base import Drafter
from foredraft.errors import ForedraftError


def find_drafter(spec: object) -> type[Drafter] | Drafter:
    """Resolve "module:Class" or "file.py:Class". A `Drafter` subclass or instance is returned as it is."""
    found = _import_attribute(spec) if isinstance(spec, str) else spec
    if isinstance(found, Drafter) or (isinstance(found, type) and issubclass(found, Drafter)):
        return found
    raise ForedraftError(
        f"There is no method {spec!r}: it is not a drafter; derive your class from foredraft.drafters.base.Drafter."
    )


def build_drafter(spec: object, runners: Sequence[object]) -> Drafter:
    """Construct the drafter that `spec` names, with the runners of its draft models as the arguments."""
    found = find_drafter(spec)
    if isinstance(found, Drafter):
        return found
    with _reported(f"Constructing {found.__name__} with {len(runners)} draft models"):
        return found(*runners)


def _import_attribute(spec: str) -> object:
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise ForedraftError(f"There is no method {spec!r}; name your own drafter as module:Class or file.py:Class.")
    with _reported(f"Importing {where}"):
        module = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
    if not hasattr(module, name):
        raise ForedraftError(f"{where} defines no {name}; give the name of a Drafter subclass after the colon.")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    package = name.partition(".")[0]
    if package not in sys.modules and not importlib.util.find_spec(package):
        _search_last(os.getcwd())  # An installed command, unlike `python -m`, does not search the current folder.
        if not importlib.util.find_spec(package):
            raise ForedraftError(
                f"There is no module {package!r} in the current folder or on Python's path; install it, or give its "
                "file as path/to/file.py:Class."
            )
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Run the file once in each process. It is registered under its path, so it cannot hide an installed module."""
    if not path.is_file():
        raise ForedraftError(f"There is no file {path}; give the path of the Python file that defines the drafter.")
    path = path.resolve()
    name = str(path).replace(".", "_")
    if name not in sys.modules:
        _search_last(str(path.parent))  # The file may import its neighbours.
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def describe_error(error: Exception) -> str:
    """One line that names an exception and the file and line that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    own = [frame for frame in frames if frame.filename not in (__file__, importlib.__file__, contextlib.__file__)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {' '.join(str(error).split())}"


@contextlib.contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except ForedraftError:
        raise
    except Exception as error:
        raise ForedraftError(f"{action} raised {describe_error(error)}; correct the drafter's code.") from error
