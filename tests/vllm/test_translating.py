"""MineDraft with a drafter that has another tokenizer.

An engine that shuts down takes vLLM's process groups with it, so this cannot run beside another module's engine.
"""

from tiny import save_renumbered_model
from vllm_engines import acceptance, counting, engine, minedraft, run_backlog


def test_a_drafter_with_another_tokenizer_is_accepted_and_the_text_is_kept(tiny, tiny_plain, tmp_path):
    other = str(save_renumbered_model(tmp_path / "other", tiny))
    with engine(tiny, **minedraft(draft=other, adaptive=False, deadline=5)) as llm, counting(llm) as counts:
        assert run_backlog(llm, 5) == tiny_plain
    assert 0.4 < acceptance(counts) < 1
