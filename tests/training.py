"""Short training runs on tiny models."""

import os
from unittest import mock

import torch

from foredraft.cli import run
from foredraft.train.data.corpus import Corpus, Sample


def train_arguments(model, out, *extra, prompts=40):
    """They end by their epochs, not by the clock, so that they repeat."""
    path = out.with_name(f"{prompts}-prompts.txt")
    path.write_text("".join(f"question {number}\n" for number in range(prompts)))
    arguments = ["train", "-m", model, "--out", out, "--time", "9m", "--max-tokens", 40, "--batch", 96, "--threads", 1]
    return list(
        map(str, [*arguments, *([] if "--prompts" in extra else ["--prompts", path]), "--device", "cpu", *extra])
    )


def train(model, out, *extra, **sizes):
    """The drafter is not registered, or a timing would decide what later tests draft with."""
    with mock.patch.dict(os.environ, FOREDRAFT_CACHE="off"):
        assert run(train_arguments(model, out, *extra, **sizes)) == 0
    return out


def random_entries(folder, lengths, width=0):
    """A corpus of random texts, whose stored hidden states are all -1."""
    corpus, generator = Corpus(folder), torch.Generator().manual_seed(0)
    texts = [torch.randint(256, (length,), generator=generator) for length in lengths]
    states = [torch.full((length - 1, width), -1, dtype=torch.bfloat16) for length in lengths]
    corpus.add([Sample(number, text, 1, states[number]) for number, text in enumerate(texts)], 0)
    return corpus.entries
