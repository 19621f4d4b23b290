"""The mapping between two vocabularies, against the tokenizers' own encodings of the whole text."""

from itertools import accumulate, permutations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from vocabularies import FRAGMENTS, trained

from foredraft import SamplingParams
from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.drafters.base import Context
from foredraft.drafters.draft import Draft
from foredraft.drafters.small.translating.drafter import TranslatingDrafter
from foredraft.drafters.small.translating.masses import Masses
from foredraft.drafters.small.translating.transcript import Transcript
from foredraft.drafters.small.translating.translator import Translator
from foredraft.engine.budget import StepBudget
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.sampling.sampler import Sampler
from foredraft.text.messages import ChatPrompt
from foredraft.text.speller import Speller

STYLES = ["llama3", "smollm", "sentencepiece"]  # three digits to a token; one; and bytes for all but ASCII
BACKEND = CpuBackend(1)
texts = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14).map(lambda parts: "Hello" + "".join(parts))


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {style: trained(tmp_path_factory.mktemp(style), style) for style in STYLES}


@pytest.fixture(scope="module", params=list(permutations(STYLES, 2)), ids=" from ".join)
def translator(request, tokenizers):
    target, drafter = (tokenizers[style] for style in request.param)
    return Translator(target, drafter, {target.eos_token_id})


def spelled(speller, tokens):
    return b"".join(map(speller.spell, tokens))


@pytest.mark.parametrize("style", STYLES)
@given(text=texts, start=st.integers(0, 40), end=st.integers(0, 60))
def test_any_slice_of_bytes_is_spelled_exactly(tokenizers, style, text, start, end):
    speller, piece = Speller(tokenizers[style]), text.encode()[start:end]
    assert spelled(speller, speller.tokenize(piece)) == piece


@pytest.mark.parametrize("style", STYLES[:2])
def test_extensions_are_the_tokens_that_begin_with_the_same_bytes(tokenizers, style):
    speller = Speller(tokenizers[style])
    pieces = {token: speller.spell(token) for token in tokenizers[style].vocabulary().values()}
    for token, piece in pieces.items():
        assert set(speller.extensions(token)) == {t for t, p in pieces.items() if p.startswith(piece) and t != token}


@given(text=texts, stride=st.integers(1, 5))
@example(text="Hello" + "长城是中国的😀" * 9, stride=1)
def test_a_transcript_fed_in_steps_has_the_drafters_own_encoding(translator, text, stride):
    tokens, transcript = translator.target.tokenizer.encode(text), Transcript(translator, (), scope=None)
    drafter = translator.drafter
    for end in [*range(2, len(tokens), stride), len(tokens)]:
        settled = transcript.tokens[:]
        transcript.update(tokens[:end])
        assert transcript.tokens[: len(settled)] == settled
        assert spelled(drafter, transcript.tokens) + transcript.tail == translator.spell(tokens[:end]).removeprefix(
            b" "
        )
        assert len(drafter.tokenize(transcript.tail)) <= 9
    assert transcript.tokens[0] == drafter.tokenizer.token_id("<s>")
    assert (*transcript.tokens[1:], *drafter.tokenize(transcript.tail)) == drafter.tokenize(text.encode())


def test_a_blank_line_is_encoded_as_it_is_before_a_word(tokenizers):
    speller = Speller(tokenizers["smollm"])
    assert (
        speller.tokenize_unfinished(b"Hello\n\n")
        == speller.tokenize(b"Hello\n\n,")[:-1]
        != speller.tokenize(b"Hello\n\n")
    )


def test_a_conversation_is_read_in_the_drafters_template_and_turns_end_alike(translator):
    target, drafter = translator.target.tokenizer, translator.drafter.tokenizer
    messages = [{"role": "user", "content": "Hello"}]
    prompt = ChatPrompt(target.encode("something else altogether"), messages)
    transcript = Transcript(translator, prompt, scope=None)
    transcript.update([*prompt, *target.encode_reply("Hello the sky"), target.eos_token_id])
    assert drafter.decode(transcript.tokens).replace("> ", ">") == "<s>[user]Hello[assistant]Hello the sky</s>"
    assert translator.special_to_target(drafter.eos_token_id) == target.eos_token_id
    assert translator.special_to_target(drafter.token_id("<s>")) is None


class PerfectModel:
    """Stands in for the runner. It knows one text in its own encoding, and is lost wherever a path leaves that."""

    def __init__(self, speller, text):
        self.decoder, self.pool = SimpleNamespace(backend=BACKEND), PagePool(1)
        self._speller, tokens = speller, speller.tokenize(text.encode())
        self._tokens = tokens
        starts = accumulate(map(speller.spell, tokens), initial=b"")
        self._next = dict(zip(starts, [*tokens, speller.tokenizer.eos_token_id], strict=True))

    def can_follow(self, start):
        """Whether backing up one token is enough: all other tokens of this start are also those of the whole text."""
        tokens = self._speller.tokenize_unfinished(start)
        *settled, last = self._tokens[: len(tokens)]
        return tuple(settled) == tokens[:-1] and self._speller.spell(last).startswith(self._speller.spell(tokens[-1]))

    def open(self, transcript):
        pass

    def read(self, wanted, budget, busy):
        for branches, paths in wanted.items():
            for path in paths:
                logits = branches.logits[path] = np.zeros(self._speller.tokenizer.size, np.float32)
                if (token := self._next.get(spelled(self._speller, [*branches.transcript.tokens, *path]))) is not None:
                    logits[token] = 30


@settings(max_examples=20)
@given(text=texts, temperature=st.sampled_from([0, 0.7]))
@example(text="Hello:\n    x 1234567\n        return 👍🏽长城", temperature=0)
def test_a_perfect_drafter_drafts_the_targets_next_token_wherever_the_text_stops(translator, temperature, text):
    target = translator.target.tokenizer
    tokens = [*target.encode(text), target.eos_token_id]
    model = PerfectModel(translator.drafter, text)
    drafter = TranslatingDrafter(model, translator, target.size, width=1, lookup=None)
    params = SamplingParams(temperature=temperature)
    context = Context(
        [], PageTable(), Sampler(params, [], seed=0, index=0, stop_tokens=(), grammar=None, backend=BACKEND)
    )
    checked = 0
    for length in range(3, len(tokens)):
        context.tokens[:], draft = tokens[:length], Draft(8, 24)
        drafter.propose({context: draft}, StepBudget())
        if model.can_follow(translator.spell(tokens[:length]).removeprefix(b" ")):
            assert tokens[length] in [node.path[0] for node in draft.best()], length
            checked += 1
    assert checked or len(tokens) < 8


def test_mass_moves_from_a_token_to_the_longer_one_that_replaces_it():
    masses = Masses()
    masses.move((), (1,), 0.8)
    masses.move((), (2, 3), 0.1)
    assert masses.take_changes() == [((), {1: 0.8, 2: 0.1}), ((2,), {3: 1.0})]
    masses.move((1,), (12,), 0.6)
    masses.move((1,), (1, 4), 0.1)
    assert masses.take_changes() == [((), pytest.approx({1: 0.2, 2: 0.1, 12: 0.6})), ((1,), pytest.approx({4: 0.5}))]
