"""Keeps the drafters that fixtures train in build/trained, for other workers and for later runs of the tests."""

import fcntl
import hashlib
import json
import shutil
import sys
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from training import train

import foredraft
from foredraft.ops import _native

TESTS = Path(__file__).parent
CACHE = TESTS.parent / "build/trained"
# These files make the fixtures' models and hold their settings.
RECIPES = ["conftest.py", "glimmer.py", "tiny.py", "trained_cache.py", "training.py"]


@cache
def source_digest():
    """Changes with anything that training could depend on: our code, the kernels, the CPU or an installed package."""
    versions = sorted(f"{each.name} {each.version}" for each in distributions())
    digest = hashlib.sha256(repr([sys.version, versions, _native.instruction_sets()]).encode())
    modules = sorted(Path(foredraft.__file__).parent.rglob("*.py"))
    for path in [*modules, Path(_native.__file__), *(TESTS / name for name in RECIPES)]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def train_once(name, model, folder, *options):
    """Trains into `folder`/out, or copies an earlier run there, so that no test can change what the cache holds."""
    kept, quoted_model = CACHE / name, json.dumps(str(model))
    origin, stamp = kept / "model.json", kept / source_digest()  # The stamp is written last.
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists():
            shutil.copytree(kept / "run", folder, dirs_exist_ok=True)
            for path in folder.rglob("config.json"):  # It names the target's folder, which is new in each session.
                path.write_text(path.read_text().replace(origin.read_text(), quoted_model))
        else:
            if kept.exists():
                shutil.rmtree(kept)
            train(model, folder / "out", *options, prompts=80)
            shutil.copytree(folder, kept / "run")
            origin.write_text(quoted_model)
            stamp.touch()
    return folder / "out"
