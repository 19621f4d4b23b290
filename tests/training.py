"""Short training runs on tiny models."""

import os
from unittest import mock

from foredraft.cli import run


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
