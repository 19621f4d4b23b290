"""A draft model that rests takes in the target's hidden states late, and then drafts as if it had not."""

import pytest
from eagles import DRAFT_VOCAB, save_shallow_eagle
from engines import fix_costs, greedy

from foredraft import LLM
from foredraft.engine import absorbing
from foredraft.engine.budget import Mode
from foredraft.engine.costs import CostCurve
from foredraft.engine.modes import MeasuredModes


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_states_that_wait_give_the_same_drafts(request, target, tmp_path, monkeypatch, kind):
    draft = request.getfixturevalue("trained") if kind == "dflash" else save_shallow_eagle(tmp_path)
    bias = {} if kind == "dflash" else dict.fromkeys(DRAFT_VOCAB[12:15].tolist(), 100)  # Chance makes it right.
    joined, join = [], absorbing._joined

    def accepted(most_held_rows):
        steps = iter(range(1000))
        fix_costs(monkeypatch, *(CostCurve({1: cost, 500: cost}) for cost in (1, 0.01)))
        monkeypatch.setattr(
            MeasuredModes, "choose", lambda *_, **__: Mode.PLAIN if next(steps) % 25 < 20 else Mode.MODEL
        )
        monkeypatch.setattr(absorbing, "_MOST_HELD_ROWS", most_held_rows)
        monkeypatch.setattr(absorbing, "_joined", lambda held: joined.append(len(held)) or join(held))
        prompts = [f"<|im_start|>user\nquestion {number}<|im_end|>\n<|im_start|>assistant\n" for number in range(5)]
        with LLM(target, method=kind, draft=draft, max_batch=3, threads=1) as llm:
            results = llm.generate(prompts, [greedy(30 + 17 * number, logit_bias=bias) for number in range(5)])
        return [(each.stats.drafted_by_position, each.stats.accepted_by_position) for each in results]

    at_once = accepted(1)
    assert set(joined) == {1}
    assert sum(sum(counts) for _, counts in at_once) > 5
    assert accepted(256) == at_once
    assert max(joined) > 15
