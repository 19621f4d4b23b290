"""Reads `quantization_config`, and refuses whatever would not run as the weights alone say.

Only weights are quantised here, so the fields about activations and the KV cache are not read.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from foredraft.checkpoints.fields import Json, count, flag, malformed, section
from foredraft.checkpoints.quantized.scheme import Layout, QuantizationConfig, Scheme
from foredraft.errors import ForedraftError

MXFP4 = "mxfp4"
"""The `quant_method` of gpt-oss, which was published with its experts in MXFP4."""
QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
"""The second is from early releases of compressed-tensors, and the third is MLX's."""

_EVERY_LAYER = re.compile("")
_HEAD = re.compile(r"lm_head")
_NOT_LINEAR = re.compile(r".*(embed_tokens|router|mlp\.gate$|shared_expert_gate)")
_CLASSES = {"Linear": re.compile(r"(?!.*embed_tokens)"), "Embedding": re.compile(r".*embed_tokens")}
_FORMATS: dict[str, Layout] = {
    **dict.fromkeys(("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"), "packed"),
    **dict.fromkeys(("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"), "plain"),
}


def read_quantization(config: Json) -> QuantizationConfig | None:
    """From the whole of config.json."""
    if (name := next(filter(config.get, QUANTIZATION_FIELDS), None)) is None:
        return None
    fields = section(config, name)
    if (method := str(fields.get("quant_method")).lower()) not in _READERS:
        raise ForedraftError(
            f"There is no support for weights that are quantised with quant_method {fields.get('quant_method')!r}; use "
            "the original model with quantize='int8', or a copy in GGUF, AWQ, GPTQ, compressed-tensors or FP8."
        )
    return _READERS[method](fields)


def _read_awq(fields: Json) -> QuantizationConfig:
    _choice("AWQ", fields, ("version", "format", "checkpoint_format"), ["gemm"])
    if fields.get("backend") == "llm-awq":
        raise _refusal("AWQ", "backend", "llm-awq")
    bits = _choice("AWQ", fields, ["bits", "w_bit"], [4])
    scheme = Scheme(layout="awq", bits=bits, symmetric=False, group_size=_group_size(fields))
    ignored = [_HEAD, _NOT_LINEAR, *_parts_of_names(fields, "modules_to_not_convert")]
    return QuantizationConfig(method="awq", patterns=[(_EVERY_LAYER, scheme)], ignored=ignored)


def _read_gptq(fields: Json) -> QuantizationConfig:
    """GPTQModel's `dynamic` maps "+:PATTERN" to the fields in which some layers differ, and "-:PATTERN" skips them."""
    patterns, ignored = [], [_NOT_LINEAR] if flag(fields, "lm_head") else [_HEAD, _NOT_LINEAR]
    for key in (dynamic := section(fields, "dynamic")):
        pattern = _pattern("dynamic", key.removeprefix("-:").removeprefix("+:"))
        if key.startswith("-:"):
            ignored.append(pattern)
        else:
            patterns.append((pattern, _gptq_scheme({**fields, **section(dynamic, key)})))
    patterns.append((_EVERY_LAYER, _gptq_scheme(fields)))
    return QuantizationConfig(method="gptq", patterns=patterns, ignored=ignored)


def _gptq_scheme(fields: Json) -> Scheme:
    _refuse_set("GPTQ", fields, "is_marlin_format", "rotation", "adapter")
    _choice("GPTQ", fields, ["pack_dtype"], ["int32"])
    group_size = _group_size(fields)
    is_static = flag(fields, "static_groups") or flag(section(fields, "meta"), "static_groups")
    return Scheme(
        layout=_choice("GPTQ", fields, ["checkpoint_format", "format"], ["gptq", "gptq_v2"]),
        bits=_choice("GPTQ", fields, ["bits"], [4, 2, 3, 8]),
        symmetric=fields.get("sym") is None or flag(fields, "sym"),
        group_size=group_size,
        act_order=flag(fields, "desc_act") and group_size is not None and not is_static,
    )


def _read_fp8(fields: Json) -> QuantizationConfig:
    _refuse_set("FP8", fields, "weight_scale_semantics")  # GPTQModel's own FP8 divides by its scales.
    _choice("FP8", fields, ["fmt"], ["e4m3"])
    _choice("FP8", fields, ["expert_dtype"], ["fp8"])
    rows, inputs = (1, None) if fields.get("weight_block_size") is None else _block(fields, "weight_block_size")
    scheme = Scheme(layout="plain", bits=8, floating=True, group_size=inputs, group_rows=rows)
    skipped = (*_parts_of_names(fields, "modules_to_not_convert"), *_parts_of_names(fields, "ignored_layers"))
    return QuantizationConfig(method="fp8", patterns=[(_EVERY_LAYER, scheme)], ignored=[_HEAD, _NOT_LINEAR, *skipped])


def _read_compressed_tensors(fields: Json) -> QuantizationConfig | None:
    """A target is a layer's name, "re:PATTERN" or a class, and they take precedence in that order."""
    _refuse_set("compressed-tensors", fields, "transform_config", "moe_sparsity_config")
    if (sparse := section(fields, "sparsity_config").get("format", "dense")) != "dense":
        raise _refusal("compressed-tensors", "the sparsity_config", sparse)
    targets: dict[str, Scheme] = {}
    for name in (groups := section(fields, "config_groups")):
        if weights := section(group := section(groups, name), "weights"):
            scheme = _compressed_scheme({**weights, "format": group.get("format") or fields.get("format")})
            targets |= dict.fromkeys(_strings(group, "targets"), scheme)
    patterns = [(_target("targets", target), targets[target]) for target in sorted(targets) if target.startswith("re:")]
    patterns += [(pattern, targets[name]) for name, pattern in _CLASSES.items() if name in targets]
    ignored = [_target("ignore", target) for target in _strings(fields, "ignore")]
    config = QuantizationConfig(method="compressed-tensors", named=targets, patterns=patterns, ignored=ignored)
    return config if targets else None


def _compressed_scheme(weights: Json) -> Scheme:
    def choice(name: str, known: Collection[Any]) -> Any:
        return _choice("compressed-tensors", weights, [name], known)

    if weights["format"] is None:
        raise malformed("quantization_config.format", None, f"one of {', '.join(_FORMATS)}")
    layout, floating = _FORMATS[choice("format", _FORMATS)], choice("type", ["int", "float"]) == "float"
    strategy = choice("strategy", ["tensor", "channel", "group", "block", *["tensor_group"] * floating])
    rows, inputs = _block(weights, "block_structure") if strategy == "block" else (1, None)
    inputs = count(weights, "group_size") if strategy.endswith("group") else inputs
    if is_fp4 := floating and layout == "packed":
        choice("group_size", [16, 32])
    return Scheme(
        layout=layout,
        bits=choice("num_bits", [4] if is_fp4 else [8] if floating else range(8, 1, -1)),
        floating=floating,
        symmetric=choice("symmetric", [True] if floating else [True, False]),
        group_size=inputs,
        group_rows=rows,
        act_order=str(weights.get("actorder")).lower() in ("group", "dynamic", "true"),
    )


def _read_mxfp4(fields: Json) -> QuantizationConfig:
    scheme = Scheme(layout="gpt-oss", bits=4, floating=True, group_size=32)
    return QuantizationConfig(method=MXFP4, patterns=[(re.compile(r".*\.experts\."), scheme)])


_READERS: dict[str, Callable[[Json], QuantizationConfig | None]] = {
    "awq": _read_awq,
    "gptq": _read_gptq,
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    MXFP4: _read_mxfp4,
}


def _choice(method: str, fields: Json, names: Iterable[str], known: Collection[Any]) -> Any:
    """The value of a field that has any of these names. The first of the `known` values is the default."""
    known = list(known)
    given = {name: fields[name] for name in names if fields.get(name) is not None}
    values = [value.lower() if isinstance(value, str) else value for value in given.values()]
    for name, value in zip(given, values, strict=True):
        if value not in known:
            raise _refusal(method, name, value, f"one with {name} {' or '.join(map(repr, known))}")
    return known[known.index(values[0]) if values else 0]


def _refuse_set(method: str, fields: Json, *names: str) -> None:
    for name in filter(fields.get, names):
        raise ForedraftError(
            f"There is no support for {method} weights with {name}; use a copy without it, or the original model with "
            "quantize."
        )


def _refusal(method: str, name: str, value: object, instead: str = "another copy") -> ForedraftError:
    return ForedraftError(
        f"There is no support for {method} weights with {name} {value!r}; use {instead}, or the original model with "
        "quantize."
    )


def _group_size(fields: Json) -> int | None:
    return None if fields.get("group_size") == -1 else count(fields, "group_size", default=128)


def _block(fields: Json, name: str) -> tuple[int, int]:
    match fields.get(name):
        case [int(rows), int(inputs)] if min(rows, inputs) > 0:
            return rows, inputs
    raise malformed(name, fields.get(name), "two positive whole numbers")


def _strings(fields: Json, name: str) -> list[str]:
    values = fields.get(name) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise malformed(name, values, "a list of layers' names")
    return values


def _parts_of_names(fields: Json, name: str) -> list[re.Pattern[str]]:
    """Each entry stands for the layers that have it in their names, between dots. A star stands for anything."""
    parts = (re.escape(part.strip(".")).replace(r"\*", ".*") for part in _strings(fields, name))
    return [re.compile(rf"(.*\.)?{part}(\.|$)") for part in parts]


def _target(name: str, target: str) -> re.Pattern[str]:
    return _pattern(name, target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$")


def _pattern(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise malformed(f"A pattern of {name}", pattern, f"a regular expression ({error})") from error
