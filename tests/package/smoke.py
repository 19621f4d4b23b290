"""Checks that an installed foredraft is whole: its kernels, its data files and its command."""

import subprocess
import sys
import tempfile
from pathlib import Path

import foredraft
from foredraft.ops import _native

CHECKOUT = Path(__file__).parents[2]


def check_files():
    installed, source = Path(foredraft.__file__).parent, CHECKOUT / "src" / "foredraft"
    assert installed.is_relative_to(sys.prefix), f"{installed} is not this environment's copy"
    assert Path(_native.__file__).is_relative_to(installed)
    for path in source.rglob("*.*"):
        if path.suffix not in (".pyc", ".so") and not path.name.startswith("."):
            assert (installed / path.relative_to(source)).exists(), f"{path} was not installed"


def check_generation(model):
    params = foredraft.SamplingParams(max_tokens=16, temperature=0, ignore_eos=True)
    with (
        foredraft.LLM(model, method="plain", device="cpu") as plain,
        foredraft.LLM(model, method="chain", draft=model, draft_tokens=3, device="cpu") as chain,
    ):
        [expected], [result] = plain.generate("Hello", params), chain.generate("Hello", params)
    assert result.token_ids == expected.token_ids
    assert result.stats.accepted > 0


def check_command(model):
    command = Path(sys.executable).with_name("foredraft")
    arguments = ["generate", "--model", model, "--max-tokens", "4", "--json", "Hello"]
    assert b"token_ids" in subprocess.run([command, *arguments], input=b"", check=True, stdout=subprocess.PIPE).stdout


if __name__ == "__main__":
    check_files()
    sys.path.append(str(CHECKOUT / "tests"))
    from tiny import save_tiny_model

    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        check_generation(folder)
        check_command(folder)
    print(f"foredraft works from {sys.prefix}")
