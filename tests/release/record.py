"""Records a release for test_release.py: its public interface, and small samples of everything that users store.

Run it once for each release, with that release installed. It writes tests/release/NAME, which never changes again.
NAME is the version, unless another is given.

    PYTHONPATH=tests python -m release.record [NAME]
"""

import contextlib
import io
import itertools
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from browsing import ask, button, open_browser
from release.interface import PARTS, run_command
from serving import serving
from tiny import save_tiny_model

import foredraft
from foredraft import cli
from foredraft.drafters.loading.registered import register

PROMPTS = [f"q{number}" for number in range(14)]
_TRAIN = "train -m model --prompts prompts.txt --time 9m --max-tokens 20 --batch 48 --threads 1 --device cpu"
_SHAPE = "--mlp-size 16 --block-size 4 --learning-rate 0.01"
_DFLASH = f"{_TRAIN} {_SHAPE} --layers 1 --data training/flexdraft/work/data"
_BENCH = "bench -m model --prompts prompts.txt --limit 2 --max-tokens 5 --json"
COMMANDS = {
    # These two are interrupted. The first holds the data, and all the others share it.
    "training/flexdraft": f"{_TRAIN} {_SHAPE} --method flexdraft --epochs 40",
    "training/dflash": f"{_DFLASH} --epochs 40",
    "drafters/d2sd-8-bit": f"{_DFLASH} --method d2sd --bits 8 --epochs 40",
    "drafters/flexdraft-bonus-8-bit": f"{_TRAIN} {_SHAPE} --data training/flexdraft/work/data --method flexdraft "
    "--calibration bonus --bits 8 --epochs 40",
    # Between them, these contenders use every key that --method takes.
    "bench/finished": f"{_BENCH} --temperature 0.5 --concurrency 2 --rate 1000 --timeline "
    "--method plain,quantize=int8,threads=1,device=cpu,max_batch=2,max_context=99,cache_tokens=512,name=plain "
    "--method chain,draft=model,draft_tokens=2,acceptance=rejection,overlap=true,draft_device=cpu,threads=2,"
    "draft_threads=1,cuda_graphs=false,row_invariant=false,name=chain "
    "--method d2sd,draft=drafters/d2sd-8-bit,second=drafters/d2sd-8-bit/second,rows=4,width=2,branches=1,name=d2sd "
    "--method flexdraft,draft=drafters/flexdraft,mode=parallel,threshold=0.1,name=flexdraft "
    "--method smc,model=model,draft=model,particles=2,threshold=0.5,power=1,max_lag=4,name=smc",
    "bench/half-done": f"{_BENCH} --threads 1 --device cpu --method lookup,draft_tokens=2",
    "eval": "eval -m model --draft model --task gsm8k=sums.jsonl --max-tokens 5 --threads 1 --timed 2 --json",
    "answers.jsonl": "generate -m model --prompts prompts.txt --n 2 --max-tokens 5 --seed 1 --logprobs 1 --device cpu",
}
"""By the folder or file that each writes. They run in the release's folder, so no stored path is absolute."""


def pin_dates():
    """`eval` knows a local model by the dates of its files, which git does not keep."""
    os.utime("model/model.safetensors", (0, 0))


def count_accepted(folder, method):
    """The number of draft tokens that the tiny model accepts from a drafter, and the texts."""
    with foredraft.LLM("model", method=method, draft=folder, draft_tokens=3, device="cpu") as llm:
        results = llm.chat(conversations(), foredraft.SamplingParams(max_tokens=20, temperature=0))
    return sum(result.stats.accepted for result in results), [result.token_ids for result in results]


def conversations():
    return [[{"role": "user", "content": prompt}] for prompt in Path("prompts.txt").read_text().split()]


def chat(*lines):
    with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO("\n".join(lines).encode())))):
        run_command("chat", "-m", "model", "--method", "plain", "--max-tokens", 5, "--temperature", 0)


def _interrupt_training(folder):
    """Trains until the first saved state. The clock runs fast, since a state is saved only once a minute."""
    replace = os.replace

    def replace_and_interrupt(source, destination):
        replace(source, destination)
        if Path(destination).name == f"{Path(folder).name}.safetensors":
            raise KeyboardInterrupt

    with (
        mock.patch("os.replace", replace_and_interrupt),
        mock.patch("time.monotonic", itertools.count(0, 0.25).__next__),
    ):
        assert cli.run([*COMMANDS[folder].split(), "--out", folder]) == 130


def _record_stored_folders():
    for folder, command in COMMANDS.items():
        if folder.startswith("training"):
            _interrupt_training(folder)
            # Asked for fewer epochs than are done, a resumed run only exports the weights of its saved state.
            exported = shutil.copytree(folder, folder.replace("training", "drafters"))
            run_command(*command.split(), "--out", exported, "--epochs", 1)
        else:
            run_command(*command.split(), "--out", folder)
    cases = Path("bench/half-done/cases.jsonl")
    cases.write_text(cases.read_text().splitlines(keepends=True)[0])
    Path("bench/half-done/results.json").unlink()
    for unread in [*Path().glob("drafters/*/work"), *Path().glob("training/*/work/trial")]:
        shutil.rmtree(unread)
    for picture in list(Path().rglob("*.png")):
        picture.unlink()


def _record_registration():
    """A registration holds an absolute path, which is made relative here so that the sample can move."""
    with mock.patch.dict(os.environ, FOREDRAFT_CACHE="cache"):
        register(Path("drafters/dflash"))
    [path] = Path("cache/drafters").iterdir()
    path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def _record_page():
    """Keeps the browser's storage after two turns and an unsent message, and what the page then showed."""
    with serving(foredraft.LLM("model", method="lookup", device="cpu")) as server, open_browser() as browser:
        (page := browser.new_page()).goto(server.url)
        for text in ("Hello", "Größer?"):
            with page.expect_request_finished(lambda request: request.url.endswith("completions")):
                ask(page, text, tokens=5)
            button(page, "Retry").wait_for()
        page.get_by_label("Message").fill("Unsent")
        page.reload()
        page.locator(".turn").first.wait_for()
        stored = {"storage": page.evaluate("({...localStorage})"), "turns": page.locator(".turn").all_text_contents()}
    Path("page.json").write_text(json.dumps(stored, indent=1) + "\n")


def record(folder):
    folder.mkdir()
    shutil.copy(Path(foredraft.__file__).parents[2] / "examples/pairs.py", folder / "pairs.py.txt")
    with contextlib.chdir(folder), mock.patch.dict(os.environ, FOREDRAFT_ISA="portable", FOREDRAFT_CACHE="off"):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        save_tiny_model("model", dtype="bfloat16", num_hidden_layers=3, max_position_embeddings=2048, **sizes)
        pin_dates()
        Path("prompts.txt").write_text("".join(f"{prompt}\n" for prompt in PROMPTS))
        sums = ({"question": f"What is {number} + 1?", "answer": f"#### {number + 1}"} for number in range(4))
        Path("sums.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in sums))
        _record_stored_folders()
        chat("/system Be brief.", "Hello", "Größer?", "/save chat.json")
        _record_registration()
        _record_page()
        accepted = {str(each): count_accepted(each, each.name.split("-")[0])[0] for each in Path("drafters").iterdir()}
        Path("record.json").write_text(json.dumps({"commands": COMMANDS, "accepted": accepted}, indent=1) + "\n")
        interface = {name: sorted(set(part(Path("model")))) for name, part in PARTS.items()}
        Path("interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(__file__).with_name(sys.argv[1] if sys.argv[1:] else version("foredraft")))
