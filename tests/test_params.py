import json
import math
from dataclasses import replace

import numpy as np
import pytest

from foredraft import ForedraftError, SamplingParams, StructuredOutputsParams
from foredraft.params import with_defaults

RANGES = {  # the lowest and highest values accepted, and the nearest refused
    "n": ([1, 128], [0, 129]),
    "max_tokens": ([0, 10**30], [-1]),
    "min_tokens": ([0, 10**30], [-1]),
    "top_k": ([-1, 0, 10**30], [-2]),
    "logprobs": ([0, 20], [-1, 21]),
    "seed": ([-(2**80), 2**80], []),
    "temperature": ([0.0, 1e9], [-1e-9, 10**400]),
    "top_p": ([1e-9, 1.0], [0.0, 1.001]),
    "min_p": ([0.0, 1.0], [-0.001, 1.001]),
    "presence_penalty": ([-2.0, 2.0], [-2.001, 2.001]),
    "frequency_penalty": ([-2.0, 2.0], [-2.001, 2.001]),
    "repetition_penalty": ([0.01, 100.0], [0.0, 101]),
}


@pytest.mark.parametrize("name", RANGES)
def test_a_number_is_kept_within_its_range_and_refused_by_name_outside(name):
    accepted, refused = RANGES[name]
    for value in accepted:
        assert getattr(SamplingParams(**{name: value}), name) == value
    not_whole = [1.0, 1.5] if isinstance(accepted[0], int) else []
    for value in [*refused, *not_whole, math.nan, math.inf, -math.inf, True, "1", [1], np.eye(3)]:
        with pytest.raises(ForedraftError, match=rf"\A{name} must be [^\n]*\Z"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"min_tokens": 6, "max_tokens": 5}, "min_tokens must be an integer from 0 to 5"),
        ({"stop": ""}, "1 to 1024 characters"),
        ({"stop": ["x" * 1025]}, "1 to 1024 characters"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"stop": [1]}, "must be a string"),
        ({"stop": b"x"}, "must be a list"),
        ({"stop": "\ud83d"}, "lone surrogate"),
        ({"stop_token_ids": 2}, "must be a list"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"logit_bias": [1]}, "a dict"),
        ({"logit_bias": {-1: 1}}, "token id"),
        ({"logit_bias": {"the": 1}}, "token id"),
        ({"logit_bias": {7: -math.inf}}, r"logit_bias\[7\].*-100 to 100"),
        ({"ignore_eos": "no"}, "True or False"),
        ({"speculate": None}, "True or False"),
        ({"structured_outputs": {"regex": "a"}}, "StructuredOutputsParams"),
        ({"structured_outputs": StructuredOutputsParams(regex="a"), "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_other_bad_settings(fields, message):
    with pytest.raises(ForedraftError, match=message):
        SamplingParams(**fields)


def test_numpy_values_become_plain_ones():
    params = SamplingParams(seed=np.uint64(2**63), top_p=np.float32(0.5), stop_token_ids=np.array([3, 4]))
    assert json.dumps([params.seed, params.top_p, params.stop_token_ids]) == f"[{2**63}, 0.5, [3, 4]]"


def test_containers_are_copied_into_one_form():
    bias, stop = {"5": 1, 6: -100}, ["a"]
    params = SamplingParams(logit_bias=bias, stop=stop, stop_token_ids=None)
    bias.clear()
    stop.clear()
    assert (params.logit_bias, params.stop, params.stop_token_ids) == ({5: 1.0, 6: -100.0}, ("a",), ())
    assert SamplingParams(stop="end").stop == ("end",)
    assert replace(params) == params


def test_defaults_fill_only_what_is_unset():
    filled = with_defaults(SamplingParams(temperature=0, seed=3), {"temperature": 0.6, "top_k": 20})
    assert filled == SamplingParams(temperature=0, seed=3, top_k=20, top_p=1, min_p=0, repetition_penalty=1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"enum": {1}}}, "not valid JSON"),
        ({"json": "[]"}, "an object"),
        ({"regex": 3}, "a string"),
        ({"choice": []}, "at least one"),
        ({"choice": "yes"}, "a list"),
    ],
)
def test_bad_structured_outputs(fields, message):
    with pytest.raises(ForedraftError, match=message):
        StructuredOutputsParams(**fields)
