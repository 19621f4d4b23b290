"""The proposers, with vLLM's own scheduler."""

import psutil
import pytest
from vllm_engines import DRAFT, acceptance, counting, engine, run_backlog, speculation

from foredraft.vllm_plugin.support import has_proposers

pytestmark = pytest.mark.skipif(not has_proposers(), reason="vLLM 0.34 removed custom proposers")


@pytest.mark.parametrize(("proposer", "least_kept"), [("LookupProposer", 0.05), ("SmallModelProposer", 0.3)])
def test_a_proposer_keeps_the_text(plain, proposer, least_kept):
    settings = {"draft": DRAFT, "adaptive": False, "deadline": 5}
    with engine(speculative_config=speculation(proposer), additional_config={"foredraft": settings}) as llm:
        with counting(llm) as counts:
            assert run_backlog(llm, 8) == plain[:8]
        assert counts["spec_decode_num_accepted_tokens"] > 10
        assert acceptance(counts) > least_kept
    assert not [child for child in psutil.Process().children() if "drafter_main" in " ".join(child.cmdline())]
