"""A grammar that crashes llguidance or runs away is an error, and a good one is compiled once."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hostile import CHAINED_REFERENCES, CHAINED_RULES, OPTIONAL_LETTERS
from vocabularies import byte_level

from foredraft import LLM, ForedraftError, SamplingParams, StructuredOutputsParams
from foredraft.sampling.structured import compiler
from foredraft.sampling.structured.spec import GrammarSpec
from foredraft.sampling.structured.vetter import Vetter


def spec(**form):
    return GrammarSpec(structure=vars(StructuredOutputsParams(**form)))


@pytest.fixture
def grammars(tmp_path):
    return compiler.Grammars(byte_level(tmp_path), 258, {257})


@pytest.fixture
def trials(monkeypatch):
    vet, seen = Vetter.vet, []
    monkeypatch.setattr(Vetter, "vet", lambda self, trial: seen.append(trial) or vet(self, trial))
    return seen


@pytest.mark.parametrize("form", [{"json": CHAINED_REFERENCES}, {"grammar": CHAINED_RULES}], ids=["schema", "lark"])
def test_a_grammar_that_overflows_the_stack_is_an_error_of_the_library(target, form):
    with LLM(target, method="plain") as llm:
        with pytest.raises(ForedraftError, match="nested too deeply"):
            llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(**form)))
        [result] = llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(regex="yes")))
    assert result.text == "yes"


def test_time_memory_and_size_are_limited(grammars):
    with pytest.raises(ForedraftError, match=r"takes more than 0\.05 s"):
        grammars.start(spec(regex=OPTIONAL_LETTERS), seconds=0.05)
    with pytest.raises(ForedraftError, match="more than 2097152 bytes"):
        grammars.start(spec(regex="a" * (1 << 21)))


def test_one_schema_is_compiled_once_for_every_prompt_and_thread(target, trials):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json={"const": 1}))
    with LLM(target, method="plain") as llm, ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda _: llm.generate(["a"] * 20, params), range(3)))
    assert ({result.text for batch in batches for result in batch}, len(trials)) == ({"1"}, 1)


def test_one_process_vets_grammar_after_grammar_and_is_replaced_if_it_dies(grammars):
    others = set(psutil.Process().children())

    def vetted_by(letter):
        assert grammars.start(spec(regex=letter)).forced() is not None
        [process] = set(psutil.Process().children()) - others
        return process

    first = vetted_by("a")
    assert vetted_by("b") == first
    first.kill()
    second = vetted_by("c")
    assert second != first
    grammars.close()
    assert not second.is_running()


def test_the_cache_forgets_the_least_recent_grammar(grammars, trials, monkeypatch):
    monkeypatch.setattr(compiler, "_CACHED_GRAMMARS", 2)
    for letter in "abacab":
        grammars.start(spec(regex=letter))
    assert len(trials) == 4
    assert [grammars.is_compiled(spec(regex=letter)) for letter in "abc"] == [True, True, False]


def test_a_grammar_may_name_the_models_special_tokens(grammars):
    assert grammars.start(spec(grammar='start: <s> "a"')).forced() == 256
    with pytest.raises(ForedraftError, match="<other>"):
        grammars.start(spec(grammar="start: <other>"))
