"""The warning about a trained drafter that does not suit its target."""

import pytest
from blocks import save_block_drafter
from eagles import save_shallow_eagle
from engines import greedy
from flex import save_flex_drafter

from foredraft import LLM

UNTRAINED = {
    "dflash": lambda folder, target: save_block_drafter(folder),
    "flexdraft": lambda folder, target: save_flex_drafter(folder, target, layers=1),
    "eagle3": lambda folder, target: save_shallow_eagle(folder),
}


@pytest.mark.parametrize("kind", UNTRAINED)
@pytest.mark.parametrize("with_lookup", [False, True])
def test_a_drafter_that_is_almost_never_right_is_reported_once(target, tmp_path, caplog, kind, with_lookup):
    draft = UNTRAINED[kind](tmp_path, target)
    llm = LLM(target, method="tree" if with_lookup else kind, draft=draft, draft_tokens=2)
    llm.generate("a", greedy(50))
    assert not caplog.messages  # So few drafts prove nothing.
    llm.generate(list("bcdefgh"), greedy(50))
    [warning] = caplog.messages
    assert all(str(part) in warning for part in (draft, target, "another checkpoint", "Use the drafter"))


def test_a_drafter_that_suits_is_not_reported(target, trained, caplog):
    chats = [[{"role": "user", "content": f"question {number}"}] for number in range(16)]
    results = LLM(target, draft=trained, method="dflash", draft_tokens=2).chat(chats, greedy(40))
    assert sum(result.stats.steps for result in results) > 200
    assert not caplog.messages


def test_a_small_model_is_not_reported(target, stranger, caplog):
    [result] = LLM(target, method="chain", draft=stranger, draft_tokens=1).generate("a", greedy(200))
    assert result.stats.accepted < 10
    assert not caplog.messages
