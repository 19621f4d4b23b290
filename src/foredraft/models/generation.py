"""Reads generation_config.json: where a reply ends, which tokens it never has, and how it is sampled."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, malformed
from foredraft.checkpoints.keys import Keys
from foredraft.errors import ForedraftError
from foredraft.models.spec import ModelSpec
from foredraft.params import SamplingParams

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These are all the other settings with which transformers would choose other tokens. The rest only limit the length,
# tune a search that is off, or choose among ways to compute the same text.
_KEYS = Keys(
    fixed={
        **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "sequence_bias", "stop_strings"), ()),
        **dict.fromkeys(("force_words_ids", "constraints", "exponential_decay_length_penalty"), ()),
        **dict.fromkeys(("watermarking_config", "dola_layers", "top_h"), ()),
        **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_new_tokens"), (0,)),
        **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), (0,)),
        **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,)),
        "min_length": (0, 1),
    },
    inert=["*"],
)


def with_generation(spec: ModelSpec, config: Json, generation: Json) -> ModelSpec:
    """Older models keep their lists of tokens in config.json, so those of both files count."""
    _KEYS.check(generation, prefix="generation_config.")

    def listed(name: str, *others: Json) -> frozenset[int]:
        files = config, generation, *others
        return frozenset().union(*(read_token_ids(fields, name, spec.vocab_size) for fields in files))

    return replace(
        spec,
        eos_token_ids=spec.eos_token_ids | listed("eos_token_id"),
        suppress_tokens=tuple(sorted(listed("suppress_tokens", {"suppress_tokens": _bad_words(generation)}))),
        sampling_defaults=read_sampling_defaults(generation, "generation_config.json"),
    )


def read_token_ids(fields: Json, name: str, vocab_size: int) -> frozenset[int]:
    value = fields.get(name)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise malformed(name, value, "a token id or a list of them")
    return frozenset(token_id for token_id in ids if 0 <= token_id < vocab_size)


def read_sampling_defaults(generation: Json, source: str) -> dict[str, float]:
    """Only an explicit `do_sample: false` means greedy. Without the field a model samples, as it does in vLLM."""
    defaults = {name: generation[name] for name in _SAMPLING_FIELDS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except ForedraftError as error:
        raise ForedraftError(f"In {source}, {error}") from error
    return defaults


def _bad_words(generation: Json) -> list[int]:
    """A forbidden word of one token is a suppressed token. As in transformers, an end token is never forbidden."""
    words, ends = generation.get("bad_words_ids") or [], generation.get("eos_token_id")
    if not isinstance(words, list) or any(not isinstance(word, list) or len(word) != 1 for word in words):
        raise malformed("bad_words_ids", words, "a list of words of one token each")
    return [token for [token] in words if token not in (ends if isinstance(ends, list) else [ends])]
