import random

import pytest

from foredraft.cache.pages import PagePool
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import PAGE_SIZE, Rows
from foredraft.vllm_plugin.chains import MAX_LAG, Chains

PAGES = 64


class Model(Decoder):
    """Counts the rows that it reads, and can continue a text from scratch."""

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


def begin(chains, number, tokens, shared=False):
    chains.open(number, shared=shared)
    chains.extend(number, tokens)
    while chains.read_ahead():
        pass


def test_drafts_are_the_greedy_continuation_whatever_was_kept(model):
    dice, pool = random.Random(0), PagePool(PAGES)
    chains = Chains(model, pool, model.config.vocab_size)
    opening = dice.choices(range(256), k=40)
    texts = {0: [7], 1: [*opening], 2: opening + dice.choices(range(256), k=50)}
    for number, tokens in texts.items():
        begin(chains, number, tokens, shared=True)
    for _ in range(25):
        lengths = {number: dice.randint(1, 4) for number in texts}
        drafts = chains.draft(lengths)
        for number, tokens in texts.items():
            assert drafts[number] == model.continuation(tokens, lengths[number])
            new = drafts[number][: dice.randint(0, 4)] + dice.choices(range(256), k=dice.randint(0, 2))
            if new:
                tokens += new
                chains.extend(number, new)
    for number in texts:
        chains.close(number)
    pool.audit([])


def test_kept_drafts_are_not_read_again(model):
    chains = Chains(model, PagePool(PAGES), 256)
    begin(chains, 0, list(range(100)))
    draft = chains.draft({0: 4})[0]
    chains.extend(0, [*draft[:3], (draft[3] + 1) % 256])
    model.rows_read = 0
    chains.draft({0: 4})
    assert model.rows_read == 4


def test_an_unread_prompt_holds_up_nobody(model):
    chains = Chains(model, PagePool(PAGES), 256)
    for number, length in enumerate([MAX_LAG + 1, MAX_LAG]):
        chains.open(number, shared=False)
        chains.extend(number, list(range(length)))
    assert list(chains.draft({0: 2, 1: 2})) == [1]
    assert chains.read_ahead()
    assert list(chains.draft({0: 2, 1: 2})) == [0, 1]


@pytest.mark.parametrize("shared", [False, True])
def test_only_shared_texts_reuse_a_prefix(model, shared):
    chains = Chains(model, PagePool(PAGES), 256)
    begin(chains, 0, list(range(100)), shared=True)
    model.rows_read = 0
    begin(chains, 1, list(range(100)), shared)
    assert (model.rows_read < PAGE_SIZE) == shared


def test_a_text_that_does_not_fit_gets_no_draft(model):
    chains = Chains(model, PagePool(2), 256)
    begin(chains, 0, [1] * 20)
    assert chains.draft({0: 2})
    begin(chains, 1, [2] * 20)
    assert not chains.draft({1: 2})
    chains.close(0)
    assert chains.draft({1: 2})

    chains = Chains(model, PagePool(PAGES), 256)
    begin(chains, 0, [1] * (model.config.max_positions + 1))
    assert not chains.draft({0: 1})


def test_the_vocabularies_may_differ(model):
    chains = Chains(model, PagePool(PAGES), 10)
    begin(chains, 0, [5, 100_000, -1])
    assert all(token < 10 for token in chains.draft({0: 8})[0])
