"""The options that commands share, in groups that each build one object."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.terminal import check_decoded, exit_on_ctrl_c
from foredraft.data.text import read_text
from foredraft.errors import ForedraftError
from foredraft.methods import METHODS, with_settings
from foredraft.params import DEFAULT_GUARD, EFFORTS, SamplingParams, SMCParams, StructuredOutputsParams, check_float
from foredraft.runtime.config import RuntimeConfig, Surroundings

if TYPE_CHECKING:
    from foredraft.runtime.core import Runtime

Command = Callable[..., None]


def option_groups(**builders: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command each builder's parameters as options, and pass it what they build under the builder's keyword."""
    groups = {name: inspect.signature(builder).parameters for name, builder in builders.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_groups(**values: Any) -> None:
            built = {name: builders[name](**{key: values.pop(key) for key in group}) for name, group in groups.items()}
            command(**values, **built)

        parameters = [
            parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups
        ]
        parameters += [parameter for group in groups.values() for parameter in group.values()]
        with_groups.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_groups

    return decorate


def panel(title: str | None) -> Callable[..., Any]:
    """Return a function that declares options which --help lists under this title, or with None at its top."""

    def option(help: str, *names: str, metavar: str | None = None) -> Any:
        return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=title)

    return option


METHOD_PANELS = METHODS_PANEL, _SMC_PANEL = "Methods", "Methods: SMC-SD (approximate)"
"""The help lists these last, since `auto` needs none of their options."""

_everyday, _method, _default = panel(None), panel(METHODS_PANEL), panel("Defaults for requests")
_model, _sampling, _ending = panel("Model"), panel("Sampling"), panel("Ending")
_structure, _template, _smc = panel("Structured output"), panel("Chat template"), panel(_SMC_PANEL)

MODEL_HELP = "OWNER/NAME[:Q4_K_M] on the hub, a name that `models` lists, a folder or a GGUF file. Or give it first."

Model = Annotated[str, _everyday(MODEL_HELP, "--model", "-m")]
Quantize = Annotated[str | None, _everyday("int8 or int4 stores the model's weights in so many bits, cached on disk.")]
KVCacheDType = Annotated[
    str | None, _model("fp16, or int8 for half the size. Default: int8 for most quantised models on a CPU, else fp16.")
]
MaxContext = Annotated[int | None, _everyday("The most tokens in a prompt and its reply. Default: the model's limit.")]
CacheTokens = Annotated[int | None, _model("The size of the KV cache in tokens. Default: from free memory.")]
Threads = Annotated[int | None, _everyday("The number of CPU threads. Default: one for each usable core.")]
Device = Annotated[str, _model("auto, cpu, cuda, cuda:N, reference, or another of PyTorch's devices.")]
Overlap = Annotated[bool, _method("Draft one half of the batch while the other is verified.", "--overlap")]
DraftThreads = Annotated[int | None, _method("How many of the threads are reserved for the drafter.")]
DraftDevice = Annotated[str | None, _method("The drafter's device. Default: the model's.")]
CudaGraphs = Annotated[bool | None, _model("On a GPU, replay forward passes as CUDA graphs. Default: on.")]
RowInvariant = Annotated[bool | None, _model("On a GPU, give a seed one text under any exact method. Default: on.")]
System = Annotated[str | None, _everyday("A system message.")]


def model_options(
    *,
    model: Model,
    method: Annotated[str, _method(f"One of {', '.join(METHODS)}, or module:Class.")] = "auto",
    draft: Annotated[str | None, _method("The drafter, named as --model is. Default: a known one.")] = None,
    draft_tokens: Annotated[int | None, _method("Fix the draft's depth. Default: adapt it.")] = None,
    tree_rows: Annotated[int | None, _method("The most tokens in a draft tree.")] = None,
    tree_width: Annotated[int | None, _method("How many alternative tokens follow a node of a draft tree.")] = None,
    branches: Annotated[int | None, _method("Fix how many branches d2sd redrafts. Default: adapt it.")] = None,
    second_draft: Annotated[str | None, _method("d2sd's second drafter. Default: the one beside the first.")] = None,
    flex_mode: Annotated[str | None, _method("Force flexdraft's parallel or sequential mode.")] = None,
    flex_threshold: Annotated[float | None, _method("flexdraft skips draft tokens less likely than this.")] = None,
    acceptance: Annotated[str, _method("The acceptance rule: match or rejection.")] = "match",
    overlap: Overlap = False,
    lookup_memory: Annotated[
        bool, _method("Draft from earlier requests too. Speed can then reveal their text.")
    ] = True,
    quantize: Quantize = None,
    max_batch: Annotated[
        int | None, _model("The most requests that run at once. Default: 16, or 256 on a GPU.")
    ] = None,
    max_context: MaxContext = None,
    cache_tokens: CacheTokens = None,
    kv_cache_dtype: KVCacheDType = None,
    threads: Threads = None,
    draft_threads: DraftThreads = None,
    device: Device = "auto",
    draft_device: DraftDevice = None,
    cuda_graphs: CudaGraphs = None,
    row_invariant: RowInvariant = None,
    prefix_cache_gb: Annotated[
        float, _model("The most disk space for system prompts and tool lists. 0 keeps none.")
    ] = 8,
) -> "ModelLoader":
    """An option that is named after a field of `RuntimeConfig` sets that field, unless it is None."""
    given = {name: value for name, value in locals().items() if value is not None}
    d2sd, flex = {"branches": branches, "second": second_draft}, {"mode": flex_mode, "threshold": flex_threshold}
    given["method"] = with_settings(method, rows=tree_rows, width=tree_width, **d2sd, **flex)
    names = given.keys() & {field.name for field in fields(RuntimeConfig)}
    prefix_bytes = int(1e9 * check_float("--prefix-cache-gb", prefix_cache_gb, 0, 1e6))
    return ModelLoader(RuntimeConfig(**{name: given[name] for name in names}), Surroundings(prefix_bytes=prefix_bytes))


@dataclass(frozen=True)
class ModelLoader:
    """Loads the model once the command has made all of its cheaper checks."""

    config: RuntimeConfig
    surroundings: Surroundings

    def load(self, *, everyday: bool = True) -> "Runtime":
        """`everyday` gives the commands' sampling defaults to a model that has none."""
        # An extension module's import can swallow a KeyboardInterrupt, or turn it into an error.
        with exit_on_ctrl_c():
            from foredraft.runtime.core import Runtime
            from foredraft.runtime.everyday import load_with_everyday_sampling

        return (load_with_everyday_sampling if everyday else Runtime)(self.config, self.surroundings)


def sampling_options(
    *,
    temperature: Annotated[float | None, _everyday("0 is greedy. Default: the model's, or 0.8.")] = None,
    top_p: Annotated[float | None, _sampling("Keep this much probability. Default: the model's, or 0.95.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many tokens; 0 keeps all. Default: the model's, or 40.")] = None,
    min_p: Annotated[
        float | None, _sampling("Drop tokens below this share of the best. Default: the model's, or 0.05.")
    ] = None,
    seed: Annotated[int | None, _everyday("The same seed gives the same text.")] = None,
    presence_penalty: Annotated[float, _sampling("Penalty for a token that the reply has, -2 to 2.")] = 0.0,
    frequency_penalty: Annotated[float, _sampling("Penalty for each use in the reply, -2 to 2.")] = 0.0,
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages repeats. Default: the model's.")] = None,
    logit_bias: Annotated[list[str] | None, _sampling("Add to a token's logit. Repeatable.", metavar="ID=BIAS")] = None,
    speculate: Annotated[bool, _method("Whether to use speculative decoding.")] = True,
    particles: Annotated[int | None, _smc("The number of particles of each request. Default: 4.")] = None,
    smc_guard: Annotated[
        float | None, _smc(f"Least probability that drafts must cover; 0 is the paper's. Default: {DEFAULT_GUARD}.")
    ] = None,
    smc_threshold: Annotated[
        float | None, _smc("Resample below this share of effective particles. Default: 0.5.")
    ] = None,
    smc_power: Annotated[float | None, _smc("Sample replies by their probability to this power. Default: 1.")] = None,
    smc_max_lag: Annotated[int | None, _smc("The most tokens that streaming may lag by. Default: 64.")] = None,
    max_tokens: Annotated[int | None, _everyday("Default: until the model stops or the context is full.")] = None,
    min_tokens: Annotated[int, _ending("Do not stop before this many tokens.")] = 0,
    thinking_token_budget: Annotated[int | None, _ending("Close the reasoning after this many tokens.")] = None,
    stop: Annotated[list[str] | None, _ending("End before this text. Repeatable.")] = None,
    stop_token_ids: Annotated[list[int] | None, _ending("End at this token. Repeatable.")] = None,
    ignore_eos: Annotated[bool, _ending("Go on past the end-of-text token.", "--ignore-eos")] = False,
    json_schema: Annotated[str | None, _structure("A JSON schema, or a file that holds one.")] = None,
    json_object: Annotated[bool, _structure("Any JSON object.", "--json-object")] = False,
    regex: Annotated[str | None, _structure("A regular expression for the whole reply.")] = None,
    choice: Annotated[list[str] | None, _structure("One allowed reply. Repeatable.")] = None,
    grammar: Annotated[Path | None, _structure("A file with a Lark or GBNF grammar.")] = None,
) -> SamplingParams:
    structure = None
    if json_object or choice or any(form is not None for form in (json_schema, regex, grammar)):
        if json_schema and not json_schema.lstrip().startswith("{"):
            json_schema = read_text(Path(json_schema))
        structure = StructuredOutputsParams(
            json=json_schema and check_decoded("--json-schema", json_schema),
            regex=regex and check_decoded("--regex", regex),
            choice=[check_decoded("--choice", string) for string in choice] if choice else None,
            grammar=read_text(grammar) if grammar else None,
            json_object=json_object,
        )
    smc: dict[str, Any] = {
        "particles": particles,
        "guard": smc_guard,
        "threshold": smc_threshold,
        "power": smc_power,
        "max_lag": smc_max_lag,
    }
    smc = {name: value for name, value in smc.items() if value is not None}
    return SamplingParams(
        smc=SMCParams(**smc) if smc else None,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        seed=seed,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        repetition_penalty=repetition_penalty,
        logit_bias=dict(map(_parse_bias, logit_bias)) if logit_bias else None,
        speculate=speculate,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        thinking_token_budget=thinking_token_budget,
        stop=[check_decoded("--stop", string) for string in stop or ()],
        stop_token_ids=stop_token_ids or (),
        ignore_eos=ignore_eos,
        structured_outputs=structure,
    )


def default_options(
    *,
    system: Annotated[str | None, _default("A system message, for a conversation that has none.")] = None,
    temperature: Annotated[float | None, _default("0 is greedy. Default: the model's, or 0.8.")] = None,
    top_p: Annotated[float | None, _default("Keep this much probability.")] = None,
    top_k: Annotated[int | None, _default("Keep this many tokens; 0 keeps all.")] = None,
    min_p: Annotated[float | None, _default("Drop tokens below this share of the best.")] = None,
    seed: Annotated[int | None, _default("The same seed gives the same text.")] = None,
    presence_penalty: Annotated[float | None, _default("Penalty for a token that the reply has, -2 to 2.")] = None,
    frequency_penalty: Annotated[float | None, _default("Penalty for each use in the reply, -2 to 2.")] = None,
    repetition_penalty: Annotated[float | None, _default("Above 1 discourages repeats.")] = None,
    max_tokens: Annotated[int | None, _default("The most tokens in a reply.")] = None,
    thinking_token_budget: Annotated[int | None, _default("Close the reasoning after this many tokens.")] = None,
    stop: Annotated[list[str] | None, _default("End before this text. Repeatable.")] = None,
) -> dict[str, Any]:
    """Build the fields of `ServerSettings` that hold what a request may leave out."""
    sampling = {name: value for name, value in locals().items() if value not in (None, []) and name != "system"}
    SamplingParams(**sampling)
    return {"system": system and check_decoded("--system", system), "sampling": sampling}


def template_options(
    *,
    chat_template: Annotated[Path | None, _template("A file with a Jinja template to replace the model's.")] = None,
    chat_template_kwargs: Annotated[str | None, _template("The template's variables.", metavar="JSON")] = None,
    reasoning_effort: Annotated[str | None, _template("How much to reason, from none and minimal to max.")] = None,
) -> dict[str, Any]:
    """Build the keyword arguments that `Runtime.chat` and `Runtime.stream` take for the template."""
    arguments: dict[str, Any] = {}
    if chat_template is not None:
        arguments["chat_template"] = read_text(chat_template)
    if chat_template_kwargs is not None:
        arguments["chat_template_kwargs"] = _parse_variables(chat_template_kwargs)
    if reasoning_effort is not None:
        if reasoning_effort not in EFFORTS:
            raise ForedraftError(f"--reasoning-effort takes one of {', '.join(EFFORTS)}, not {reasoning_effort!r:.40}")
        arguments.setdefault("chat_template_kwargs", {})["reasoning_effort"] = reasoning_effort
    return arguments


def _parse_bias(text: str) -> tuple[int, float]:
    token_id, _, bias = text.partition("=")
    try:
        return int(token_id), float(bias)
    except ValueError:
        raise ForedraftError(f"--logit-bias takes a token id and a number, such as 42=-100, not {text!r}") from None


def _parse_variables(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(variables := json.loads(text), dict):
            return variables
    raise ForedraftError('--chat-template-kwargs takes a JSON object, such as {"enable_thinking": false}')
