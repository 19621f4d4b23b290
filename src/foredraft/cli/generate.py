"""`foredraft generate`: answer one prompt, or a file of them."""

import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.options import ModelLoader, System, model_options, option_groups, sampling_options, template_options
from foredraft.cli.replies import figures, show_stream
from foredraft.cli.terminal import check_decoded, notify, write
from foredraft.data.prompts import Message, Prompt, read_prompts
from foredraft.data.text import decode_text
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams
from foredraft.results import Result

if TYPE_CHECKING:
    from foredraft.runtime.core import Runtime


@option_groups(model=model_options, params=sampling_options, template=template_options)
def generate(
    *,
    prompt: Annotated[str | None, typer.Argument(help="The prompt. Default: standard input.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A text, JSON Lines, JSON or CSV file of prompts.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write each result as one line of JSON.")] = False,
    n: Annotated[int, typer.Option("--n", "-n", help="The number of samples of each prompt.")] = 1,
    logprobs: Annotated[
        int | None, typer.Option(help="With --json, give log-probabilities and this many top tokens.")
    ] = None,
    system: System = None,
    model: ModelLoader,
    params: SamplingParams,
    template: dict[str, Any],
) -> None:
    """Answer a prompt, or a file of prompts. Text goes to standard output and figures to standard error."""
    params = replace(params, n=n, logprobs=logprobs)
    if logprobs is not None and not as_json:
        raise ForedraftError("only JSON output shows --logprobs; add --json")
    if prompt is not None and prompts is not None:
        raise ForedraftError("there is both a prompt and --prompts; give one of them")
    if raw and (system is not None or template):
        raise ForedraftError("--raw skips the chat template; leave out --system and the --chat-template options")
    batch = read_prompts(prompts) if prompts is not None else [Prompt((_read_prompt(prompt),))]
    if system is not None:
        batch = [replace(each, system=check_decoded("--system", system)) for each in batch]
    if raw:
        _check_raw(batch)

    with model.load() as runtime:
        job = _Job(runtime, params, raw, template)
        if prompts is None and n == 1 and not as_json:
            show_stream(runtime.stream(job.input(batch[0]), params, **template), [])
        else:
            _answer_all(job, batch, model.arguments["max_batch"], as_json)


@dataclass(frozen=True)
class _Job:
    """The model and the settings with which every prompt is answered."""

    runtime: "Runtime"
    params: SamplingParams
    raw: bool
    template: dict[str, Any]

    def input(self, prompt: Prompt, replies: Sequence[str] = ()) -> str | list[Message]:
        return prompt.turns[0] if self.raw else prompt.conversation(replies)

    def check(self, number: int, prompt: Prompt) -> None:
        try:
            self.runtime.encode(self.input(prompt), **self.template)
        except ForedraftError as error:
            raise ForedraftError(f"prompt {number + 1}: {error}") from None

    def answer(self, number: int, prompt: Prompt) -> list[list[Result]]:
        """Return the samples of each turn of a prompt. A later turn follows the first sample of the one before."""
        turns: list[list[Result]] = []
        for _ in prompt.turns:
            request = self.input(prompt, [samples[0].text for samples in turns])
            try:
                if isinstance(request, str):
                    turns.append(self.runtime.generate(request, self.params))
                else:
                    turns.append(self.runtime.chat(request, self.params, **self.template))
            except ForedraftError as error:
                raise ForedraftError(f"prompt {number + 1}, turn {len(turns) + 1}: {error}") from None
        return turns


def _answer_all(job: _Job, batch: Sequence[Prompt], concurrency: int, as_json: bool) -> None:
    """Keep the engine's batch full, and write each prompt's results once those before it are written."""
    for number, prompt in enumerate(batch):
        job.check(number, prompt)
    pool = ThreadPoolExecutor(concurrency)
    try:
        for number, turns in enumerate(pool.map(job.answer, range(len(batch)), batch)):
            for turn, samples in enumerate(turns):
                for result in samples:
                    _show(number, turn, result, as_json)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Closing the runtime ends the requests that are running.


def _show(number: int, turn: int, result: Result, as_json: bool) -> None:
    if as_json:
        write(json.dumps({"prompt": number, "turn": turn, **asdict(result)}) + "\n")
    else:
        gap = "\n" if number or turn or result.index else ""
        write(f"{gap}{result.text}\n")
        notify(f"prompt {number + 1}, turn {turn + 1}, sample {result.index + 1} {figures(result)}")


def _read_prompt(argument: str | None) -> str:
    if argument is None or argument == "-":
        if argument is None and sys.stdin and sys.stdin.isatty():
            raise ForedraftError("there is no prompt; give one as an argument, on standard input or with --prompts")
        argument = decode_text(sys.stdin.buffer.read() if sys.stdin else b"", "standard input").removesuffix("\n")
    if not argument.strip():
        raise ForedraftError("the prompt is empty; give some text as an argument or on standard input")
    return check_decoded("the prompt", argument)


def _check_raw(batch: Sequence[Prompt]) -> None:
    for number, prompt in enumerate(batch, 1):
        if len(prompt.turns) > 1 or prompt.system or prompt.history:
            raise ForedraftError(f"prompt {number} is a conversation, which needs the chat template; leave out --raw")
