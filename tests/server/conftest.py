import pytest
from serving import serving
from tiny import save_tiny_model
from transformers import AutoTokenizer
from vocabularies import byte_level

from foredraft import LLM, StructuredOutputsParams
from foredraft.sampling.structured.compiler import Grammars
from foredraft.sampling.structured.reply import reply_grammar
from foredraft.text.reply_formats import TOOL_FORMATS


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


@pytest.fixture(scope="module", params=["spelled", "added", "special"])
def fits(request, tmp_path_factory):
    """Whether a reply is allowed, for each way in which a tokenizer may hold the markers."""
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    folder = tmp_path_factory.mktemp(request.param)
    tokenizer = byte_level(folder, added=markers if request.param == "added" else ())
    if request.param == "special":
        loaded = AutoTokenizer.from_pretrained(folder)
        loaded.add_tokens(
            [
                *markers,
                "<|python_tag|>",
                "<|channel>",
                "<channel|>",
                *(m for each in TOOL_FORMATS.values() for m in each.markers),
            ],
            special_tokens=True,
        )
        loaded.save_pretrained(folder)
        tokenizer = type(tokenizer)(folder, "special")
    grammars = Grammars(tokenizer, tokenizer.size, {tokenizer.eos_token_id})

    def check(text, layout, structure=None):
        params = StructuredOutputsParams(**structure) if structure else None
        place = grammars.start(reply_grammar(layout, params, grammars.special_token))
        for token in [*tokenizer.encode_reply(text), tokenizer.eos_token_id]:
            if not place.allowed()[token]:
                return False
            place = place.after(token)
        return True

    return check
