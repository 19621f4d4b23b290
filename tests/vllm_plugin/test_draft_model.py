import random

import pytest

from foredraft.cache.pages import PagePool
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import PAGE_SIZE, Rows
from foredraft.vllm_plugin.draft_model import MAX_PENDING_TOKENS, DraftModel

PAGES = 64


class Model(Decoder):
    """Counts the rows that it runs, and can continue a text from scratch."""

    rows_read = 0

    def run(self, rows):
        self.rows_read += len(rows)
        return super().run(rows)

    def continuation(self, tokens, length):
        text = list(tokens)
        for _ in range(length):
            rows = Rows()
            rows.add_sequence(list(range(PAGES, 2 * PAGES)), text)
            rows.want_logits()
            text.append(int(super().run(rows).argmax()))
        return text[len(tokens) :]


@pytest.fixture
def model(target):
    source, backend = ModelSource(target), CpuBackend(1)
    return Model(
        source.config, load_weights(source.config, source.weights(), backend, quantize="int8"), backend, 2 * PAGES
    )


def begin(draft_model, number, tokens, shared=False):
    draft_model.open(number, shared=shared)
    draft_model.extend(number, tokens)
    while draft_model.prefill_chunk():
        pass


def test_drafts_are_the_greedy_continuation_whatever_was_accepted(model):
    dice, pool = random.Random(0), PagePool(PAGES)
    draft_model = DraftModel(model, pool, model.config.vocab_size)
    opening = dice.choices(range(256), k=40)
    texts = {0: [7], 1: [*opening], 2: opening + dice.choices(range(256), k=50)}
    for number, tokens in texts.items():
        begin(draft_model, number, tokens, shared=True)
    for _ in range(25):
        lengths = {number: dice.randint(1, 4) for number in texts}
        drafts = draft_model.draft(lengths)
        for number, tokens in texts.items():
            assert drafts[number] == model.continuation(tokens, lengths[number])
            new = drafts[number][: dice.randint(0, 4)] + dice.choices(range(256), k=dice.randint(0, 2))
            if new:
                tokens += new
                draft_model.extend(number, new)
    for number in texts:
        draft_model.close(number)
    pool.audit([])


def test_accepted_draft_tokens_are_not_computed_again(model):
    draft_model = DraftModel(model, PagePool(PAGES), 256)
    begin(draft_model, 0, list(range(100)))
    draft = draft_model.draft({0: 4})[0]
    draft_model.extend(0, [*draft[:3], (draft[3] + 1) % 256])
    model.rows_read = 0
    draft_model.draft({0: 4})
    assert model.rows_read == 4


def test_a_prompt_in_prefill_holds_up_nobody(model):
    draft_model = DraftModel(model, PagePool(PAGES), 256)
    for number, length in enumerate([MAX_PENDING_TOKENS + 1, MAX_PENDING_TOKENS]):
        draft_model.open(number, shared=False)
        draft_model.extend(number, list(range(length)))
    assert list(draft_model.draft({0: 2, 1: 2})) == [1]
    assert draft_model.prefill_chunk()
    assert list(draft_model.draft({0: 2, 1: 2})) == [0, 1]


@pytest.mark.parametrize("shared", [False, True])
def test_only_shared_texts_reuse_a_prefix(model, shared):
    draft_model = DraftModel(model, PagePool(PAGES), 256)
    begin(draft_model, 0, list(range(100)), shared=True)
    model.rows_read = 0
    begin(draft_model, 1, list(range(100)), shared)
    assert (model.rows_read < PAGE_SIZE) == shared


def test_a_text_that_does_not_fit_gets_no_draft(model):
    draft_model = DraftModel(model, PagePool(2), 256)
    begin(draft_model, 0, [1] * 20)
    assert draft_model.draft({0: 2})
    begin(draft_model, 1, [2] * 20)
    assert not draft_model.draft({1: 2})
    draft_model.close(0)
    assert draft_model.draft({1: 2})

    draft_model = DraftModel(model, PagePool(PAGES), 256)
    begin(draft_model, 0, [1] * (model.config.max_positions + 1))
    assert not draft_model.draft({0: 1})


def test_the_vocabularies_may_differ(model):
    draft_model = DraftModel(model, PagePool(PAGES), 10)
    begin(draft_model, 0, [5, 100_000, -1])
    assert all(token < 10 for token in draft_model.draft({0: 8})[0])
