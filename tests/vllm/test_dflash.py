"""Our trained drafter, as training exports it, in vLLM's own `dflash` method and without the plugin."""

import pytest
from blocks import Paper
from vllm_engines import DRAFT, counting, engine, recording, run_backlog

from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.loading.draft_vocab import read_shortlist
from foredraft.drafters.loading.trainable import BUNDLED
from foredraft.models.source import ModelFiles
from foredraft.ops.reference.ops import to_torch
from foredraft.train.export import write_checkpoint

TARGET = DRAFT
REQUESTS = 2


@pytest.fixture(scope="module")
def exported_drafter(tmp_path_factory):
    """The bundled drafter in 16 bits."""
    folder, source = tmp_path_factory.mktemp("dflash"), BlockSource(ModelFiles(BUNDLED / "SmolLM2-135M-Instruct"))
    extras = {"training": {}, "draft_vocab": read_shortlist(source.files, source.config.decoder.vocab_size).tolist()}
    tensors = {name: to_torch(tensor) for name, tensor in source.tensors().items()}
    write_checkpoint(folder, source.files.json, tensors, target=source.config.target, bits=16, **extras)
    return folder


@pytest.fixture(scope="module")
def plain():
    with engine(TARGET) as llm:
        return run_backlog(llm, REQUESTS)


@pytest.fixture(scope="module")
def llm(exported_drafter, plain):
    speculation = {"method": "dflash", "model": str(exported_drafter), "num_speculative_tokens": 5}
    with engine(TARGET, speculative_config=speculation) as llm:
        yield llm


def test_vllm_drafts_what_the_paper_would_and_keeps_the_text(llm, plain, exported_drafter):
    """vLLM refuses a tensor that it does not know. A missing one, or a misread setting, shows only in its drafts."""
    with recording(llm) as runs:
        assert run_backlog(llm, REQUESTS) == plain
    paper = Paper(TARGET, exported_drafter)
    for run in runs:
        states = paper.aux_hidden_layers(run.tokens)
        for step in run.steps:
            logits = paper.logits(states[: step.start - 1], [run.tokens[step.start - 1]])
            drafted = [float(row[token]) for row, token in zip(logits, step.draft, strict=True)]
            assert drafted == pytest.approx(logits.amax(1).tolist(), abs=1e-3)


def test_draft_tokens_are_accepted(llm):
    with counting(llm) as counts:
        run_backlog(llm, REQUESTS)
    assert counts["spec_decode_num_accepted_tokens"] / counts["spec_decode_num_drafts"] > 0.3
