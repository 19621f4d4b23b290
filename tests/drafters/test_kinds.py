"""A new kind of draft model is one class and one line of `KINDS`."""

import json
import shutil

import numpy as np
import pytest
from engines import assert_idle, engine_of, greedy, outcome

from foredraft import LLM, ForedraftError
from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Drafter
from foredraft.drafters.loading.kinds import KINDS
from foredraft.drafters.loading.protocol import LoadedDrafter, Needs
from foredraft.drafters.loading.timing import TimedPass

PROMPT, PARAMS = "the cat", greedy(24, logit_bias={ord("x"): 100})


class PhraseDrafter(Drafter):
    """Always drafts the same tokens, and keeps the hidden states that it is shown."""

    def __init__(self, tokens):
        self.tokens, self.states = tokens, []
        self.rate = AcceptanceRate(0.9, RateCorrection())

    def propose(self, drafts, budget):
        for draft in drafts.values():
            node = draft.root
            for token in self.tokens[: draft.max_depth]:
                node = draft.add(node, token, self.rate)

    def observe(self, verified):
        self.states += [each.states for each in verified]


class PhraseKind:
    """Its checkpoint is a text, which it encodes with the target's tokenizer."""

    kind, runs_apart = "a phrase", True

    def __init__(self, name, config):
        self.name, self.config = name, config

    @classmethod
    def open(cls, files):
        return cls(files.name, files.json) if "phrase" in files.json else None

    @classmethod
    def default_for(cls, target):
        return None

    def check(self, target, settings):
        if not self.config["phrase"]:
            raise ForedraftError("The phrase is empty.")

    def needs(self, target, backend, settings):
        return Needs(weight_bytes=self.config.get("bytes", 0), aux_hidden_layers=[0, 1])

    def fetch(self, target, settings):
        assert "bytes" not in self.config, "A checkpoint that does not fit must not be downloaded."

    def load(self, request):
        tokens = request.target.tokenizer.encode(self.config["phrase"])
        timed = TimedPass(name="phrase", shape=(), weight_bytes=0, backend=request.backend, prepare=lambda _: len)
        return LoadedDrafter(drafter=PhraseDrafter(tokens), weight_bytes=0, timed_pass=timed, runners=[tokens[:1]])


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "phrase", PhraseKind)

    def save(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").touch()
        return tmp_path

    return save


@pytest.mark.parametrize("settings", [{}, {"method": "tree", "draft_tokens": 3, "overlap": True}], ids=str)
def test_a_registered_kind_drafts_and_gets_the_hidden_states_that_it_asked_for(target, checkpoint, settings):
    [plain] = LLM(target, method="plain").generate(PROMPT, PARAMS)
    llm = LLM(target, draft=checkpoint(phrase="xxxy"), **settings)
    [result] = llm.generate(PROMPT, PARAMS)
    assert outcome(result) == outcome(plain)
    assert result.stats.accepted > 5
    states = np.concatenate(engine_of(llm).speculation.drafter.states)
    assert states.shape == (len(PROMPT) + 23, 2 * 64)  # The target never runs on the last token.
    assert_idle(llm)


def test_a_class_can_ask_for_the_new_kind(target, checkpoint):
    class Own(PhraseDrafter):
        draft_kind = "phrase"

    [result] = LLM(target, method=Own, draft=checkpoint(phrase="xxxy"), draft_tokens=4).generate(PROMPT, PARAMS)
    assert result.stats.accepted_by_position == [11]  # The first and the last of the 24 tokens come alone.
    Own.draft_kind = "sentence"
    with pytest.raises(ForedraftError, match=r"no kind of draft model 'sentence'; use one of .*phrase"):
        LLM(target, method=Own)


def test_its_default_is_used_when_no_draft_is_named(target, checkpoint, monkeypatch):
    monkeypatch.setattr(PhraseKind, "default_for", lambda _: PhraseKind("usual", {"phrase": "xx"}))
    assert LLM(target)._runtime.describe()["draft"] == "usual"


@pytest.mark.parametrize(
    ("config", "method", "cause"),
    [
        ({"phrase": ""}, "auto", "The phrase is empty"),
        ({"phrase": "x"}, "chain", "is a phrase, which chain cannot use; use one of tree, auto"),
        ({"phrase": "x", "bytes": 1e15}, "auto", "GB of memory"),
    ],
)
def test_it_is_refused_as_the_other_kinds_are(target, checkpoint, config, method, cause):
    with pytest.raises(ForedraftError, match=cause):
        LLM(target, method=method, draft=checkpoint(**config))


def test_a_later_kind_can_take_a_checkpoint_that_an_earlier_one_refuses(target, tmp_path, monkeypatch):
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert LLM(target, draft=tmp_path)._runtime.describe()["draft"] == str(tmp_path)
    monkeypatch.delitem(KINDS, "translating")
    with pytest.raises(ForedraftError, match="token 97"):
        LLM(target, draft=tmp_path)
