import random
from itertools import takewhile

import pytest
from tiny import EOS_TOKEN_ID, save_renumbered_model

from foredraft.cache.pages import PagePool
from foredraft.drafters.small.translating.translator import Translator
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import PAGE_SIZE, Rows
from foredraft.text.tokenizer import Tokenizer
from foredraft.vllm_plugin.draft_model import MAX_PENDING_TOKENS, OtherTokenizerModel, SameTokenizerModel

PAGES = 64


class Model(Decoder):
    """Counts the passes and rows that it runs, and can continue a text from scratch."""

    passes = rows_read = 0

    def run(self, rows):
        self.passes += 1
        self.rows_read += len(rows.tokens)
        return super().run(rows)

    def continuation(self, tokens, length):
        text = list(tokens)
        for _ in range(length):
            rows = Rows()
            rows.add_sequence(list(range(PAGES, 2 * PAGES)), text)
            rows.want_logits()
            text.append(int(super().run(rows).argmax()))
        return text[len(tokens) :]


def load(folder):
    source, backend = ModelSource(folder), CpuBackend(1)
    return Model(
        source.config, load_weights(source.config, source.weights(), backend, quantize="int8"), backend, 2 * PAGES
    )


@pytest.fixture
def model(target):
    return load(target)


@pytest.fixture(scope="module")
def renumbered(target, tmp_path_factory):
    return save_renumbered_model(tmp_path_factory.mktemp("renumbered") / "model", target)


@pytest.fixture(params=["same tokenizer", "other tokenizer"])
def build(request, target, renumbered):
    """Makes a draft model with this many pages, and returns it with its decoder."""

    def build(pages=PAGES, vocabulary=256):
        if request.param == "same tokenizer":
            return SameTokenizerModel(decoder := load(target), PagePool(pages), vocabulary), decoder
        translator = Translator(Tokenizer(target, "target"), Tokenizer(renumbered, "drafter"), [EOS_TOKEN_ID])
        return OtherTokenizerModel(decoder := load(renumbered), pages, vocabulary, translator), decoder

    return build


def begin(draft_model, number, tokens, shared=False):
    draft_model.open(number, shared=shared)
    draft_model.extend(number, tokens)
    while draft_model.prefill_chunk():
        pass


def test_drafts_are_the_greedy_continuation_whatever_was_accepted(model):
    dice, pool = random.Random(0), PagePool(PAGES)
    draft_model = SameTokenizerModel(model, pool, model.config.vocab_size)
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


def test_translated_drafts_are_the_continuation_that_the_same_weights_give_untranslated(model, build):
    dice, (draft_model, _) = random.Random(0), build(vocabulary=model.config.vocab_size)
    texts = {0: list(b"a"), 1: list("Größe 12 你好 ".encode() * 5)}
    for number, tokens in texts.items():
        begin(draft_model, number, tokens)
    for _ in range(15):
        drafts = draft_model.draft(dict.fromkeys(texts, 3))
        for number, tokens in texts.items():
            text = list(takewhile(lambda token: token < 256, model.continuation(tokens, 3)))  # up to a special token
            assert drafts[number][: len(text)] == text
            new = text[: dice.randint(0, 3)] + dice.choices(b"ab ", k=1)
            tokens += new
            draft_model.extend(number, new)


def test_accepted_draft_tokens_take_no_pass_of_their_own(build):
    draft_model, decoder = build()
    begin(draft_model, 0, list(range(100)))
    draft = draft_model.draft({0: 4})[0]
    draft_model.extend(0, [*draft[:3], (draft[3] + 1) % 256])
    decoder.passes = 0
    assert len(draft_model.draft({0: 4})[0]) == decoder.passes == 4


def test_a_prompt_in_prefill_holds_up_nobody(build):
    draft_model, decoder = build()
    for number, length in enumerate([2 * MAX_PENDING_TOKENS, MAX_PENDING_TOKENS]):
        draft_model.open(number, shared=False)
        draft_model.extend(number, list(range(length)))
    assert list(draft_model.draft({0: 2, 1: 2})) == [1]
    decoder.rows_read = 0
    assert draft_model.prefill_chunk()
    assert decoder.rows_read == MAX_PENDING_TOKENS
    assert list(draft_model.draft({0: 2, 1: 2})) == [0, 1]


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("second", [False, True])
def test_a_prefix_is_reused_only_if_both_texts_are_shared(build, first, second):
    draft_model, decoder = build()
    begin(draft_model, 0, list(range(100)), first)
    draft_model.draft({0: 1})
    decoder.rows_read = 0
    begin(draft_model, 1, list(range(100)), second)
    assert (decoder.rows_read < PAGE_SIZE) == (first and second)


def test_a_text_that_does_not_fit_gets_no_draft_and_takes_no_pages_from_another(build):
    draft_model, _ = build(pages=10)
    for number in range(2):
        begin(draft_model, number, [number + 1] * 90)
    assert list(draft_model.draft({0: 2, 1: 2})) == [0]
    draft_model.close(0)
    while draft_model.prefill_chunk():
        pass
    assert draft_model.draft({1: 2})


def test_a_text_beyond_the_context_gets_a_draft_only_by_translation(build):
    draft_model, decoder = build()
    begin(draft_model, 0, [1] * (decoder.config.max_positions + 1))
    assert bool(draft_model.draft({0: 1})) == isinstance(draft_model, OtherTokenizerModel)


def test_the_heads_may_differ_in_size(build):
    draft_model, _ = build(vocabulary=128)
    begin(draft_model, 0, [5, 100_000, -1])
    assert max(draft_model.draft({0: 8})[0]) < 128
