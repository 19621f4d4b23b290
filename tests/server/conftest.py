import pytest
from serving import serving
from tiny import save_tiny_model

from foredraft import LLM


@pytest.fixture(scope="module")
def server(target):
    with serving(LLM(target, method="tree", draft=target, draft_tokens=3, threads=1)) as served:
        yield served


@pytest.fixture(scope="module")
def library(target):
    """Says what the server should answer."""
    with LLM(target, method="plain", threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """Its context is too long to fill while a test waits."""
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 17)
