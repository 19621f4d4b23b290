"""The routes, through OpenAI's own client, against the Python API."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import HELLO, NAME, serving

from foredraft import LLM, SamplingParams, SMCParams, StructuredOutputsParams

LETTERS = {str(token): 8 for token in b"abcdefgh "}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["colour", "count"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"temperature": 0}, {}),
        ({"temperature": 0.8, "top_p": 0.9, "n": 3}, {"top_k": 20, "min_p": 0.01}),
        ({"presence_penalty": 1.5, "frequency_penalty": -0.5}, {"repetition_penalty": 1.3, "min_tokens": 9}),
        ({"logit_bias": LETTERS, "stop": ["ab", "c d"], "n": 4}, {}),
        ({"logit_bias": LETTERS}, {"stop_token_ids": [101], "ignore_eos": True}),
    ],
)
def test_a_reply_is_the_librarys_streamed_or_not(server, library, fields, extra):
    fields = fields | {"seed": 5, "max_tokens": 30}
    expected = library.chat(HELLO, SamplingParams(**fields, **extra))
    whole = server.chat(**fields, extra=extra)
    *chunks, last = server.chat(**fields, extra=extra, stream=True, stream_options={"include_usage": True})
    for result, choice in zip(expected, whole.choices, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == result.index]
        assert choice.message.content == "".join(each.delta.content or "" for each in own) == result.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [result.finish_reason]
        assert (choice.index, choice.finish_reason) == (result.index, result.finish_reason)
        assert own[0].delta.role == choice.message.role == "assistant"
    tokens = expected[0].stats.prompt_tokens, sum(len(result.token_ids) for result in expected)
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*tokens, sum(tokens))
    assert {(chunk.id, chunk.object, chunk.model) for chunk in chunks} == {(last.id, "chat.completion.chunk", NAME)}
    assert not last.choices


def test_under_load_each_reply_is_what_the_library_gives_alone(target, library):
    def ask(seed):
        return served.complete(f"Prompt {seed}" * seed, seed=seed, max_tokens=40, extra={"return_token_ids": True})

    seeds = range(1, 25)
    with serving(LLM(target, draft=target, max_batch=6, cache_tokens=512)) as served, ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, seeds))
        served.wait_until_idle()
    for seed, reply in zip(seeds, replies, strict=True):
        [alone] = library.generate(f"Prompt {seed}" * seed, SamplingParams(seed=seed, max_tokens=40))
        assert reply.choices[0].token_ids == alone.token_ids


@pytest.mark.parametrize("prompt", ["ab", ["ab", "cd"], [97, 98], [[97, 98], [99, 100]]])
def test_a_prompt_is_text_or_ids_and_one_or_several(server, library, prompt):
    count = 2 if prompt[-1] in ("cd", [99, 100]) else 1
    expected = library.generate(["ab", "cd"][:count], SamplingParams(n=2, seed=1, max_tokens=16))
    reply = server.complete(prompt, n=2, seed=1, echo=True)
    echoes = ["ab", "ab", "cd", "cd"]
    assert [(c.index, c.text) for c in reply.choices] == [(i, echoes[i] + r.text) for i, r in enumerate(expected)]
    assert reply.usage.prompt_tokens == 2 * count


def test_log_probabilities(server, library):
    [result] = library.chat(HELLO, SamplingParams(seed=2, max_tokens=12, logprobs=3))
    fields = {"seed": 2, "max_tokens": 12, "logprobs": True, "top_logprobs": 3}
    entries = server.chat(**fields).choices[0].logprobs.content
    assert entries == [
        each for chunk in server.chat(**fields, stream=True) for each in chunk.choices[0].logprobs.content
    ]
    assert [(each.bytes, each.logprob) for each in entries] == [([e.token_id], e.logprob) for e in result.logprobs]
    assert [[top.logprob for top in each.top_logprobs] for each in entries] == [
        [*e.top.values()] for e in result.logprobs
    ]

    choice = server.complete(seed=2, logprobs=2, logit_bias=LETTERS, temperature=0.1, max_tokens=5).choices[0]
    assert ("".join(choice.logprobs.tokens), choice.logprobs.text_offset) == (choice.text, [0, 1, 2, 3, 4])
    chosen = [top[token] for top, token in zip(choice.logprobs.top_logprobs, choice.logprobs.tokens, strict=True)]
    assert chosen == choice.logprobs.token_logprobs


def test_what_other_clients_send_is_taken(server):
    expected = server.chat([{"role": "system", "content": "a\nb"}, *HELLO], seed=1, max_tokens=8)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    extra = {"chat_id": "1", "keep_alive": "5m", "metadata": {}, "typical_p": 1.0, "best_of": 1, "tools": None}
    messages = [{"role": "developer", "content": parts, "name": None}, *HELLO]
    reply = server.chat(messages, seed=1, max_completion_tokens=8, stop=None, user="me", store=False, extra=extra)
    assert reply.choices[0].message.content == expected.choices[0].message.content
    as_curl = server.http.post("/v1/completions", content='{"prompt": "a"}', headers={"content-type": "text/plain"})
    assert as_curl.json()["object"] == "text_completion"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"typical_p": 0.5}, "typical_p would change the output"),
        ({"functions": [{"name": "f"}]}, "use tools"),
        ({"chat_template": "{{ 1 }}"}, "chat_template would change"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": "hot"}, "temperature: Input should be a valid number"),
        ({"logit_bias": {"999": 1}}, "from 0 to 258"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "maximum context length is 512"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"guided_regex": "(", "stream": True}, "cannot be followed"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "more than one way"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"n": 33}, "32 samples"),
        ({"smc": {"particles": 17}}, "16 particles"),
        ({"smc": {"particle": 2}}, "smc.particle: Extra"),
    ],
)
def test_a_refusal_is_in_openais_shape_and_names_its_cause(server, fields, said):
    with pytest.raises(openai.BadRequestError, match=said) as raised:
        server.chat(extra=fields)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}
    assert raised.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("extra", "form"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            {"json": SCHEMA},
        ),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"structured_outputs": {"regex": "[0-9]{3}-x"}}, {"regex": "[0-9]{3}-x"}),
        ({"guided_choice": ["yes", "no"], "response_format": {"type": "text"}}, {"choice": ["yes", "no"]}),
        ({"grammar": 'root ::= "a" [0-2]'}, {"grammar": 'root ::= "a" [0-2]'}),
    ],
)
def test_structured_output_under_each_of_its_names(server, library, extra, form):
    params = SamplingParams(seed=3, max_tokens=60, structured_outputs=StructuredOutputsParams(**form))
    text = server.chat(seed=3, max_tokens=60, extra=extra).choices[0].message.content
    assert text == library.chat(HELLO, params)[0].text
    assert "json" not in form or json.loads(text).keys() == {"colour", "count"}


def test_each_request_chooses_how_it_is_decoded_and_is_told(server):
    usual, plain, smc = (
        server.chat(seed=1, max_tokens=30, extra=extra | {"ignore_eos": True}).choices[0]
        for extra in ({}, {"speculate": False}, {"smc": {"particles": 3}})
    )
    figures = [(each.speculation["method"], each.speculation["exact"]) for each in (usual, plain, smc)]
    assert figures == [("tree", True), ("plain", True), ("smc", False)]
    assert usual.speculation["steps"] + usual.speculation["accepted"] == plain.speculation["steps"] == 29
    assert usual.speculation["accepted"] > plain.speculation["drafted"] == 0
    assert usual.message == plain.message
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, smc=SMCParams(particles=3))
    [result] = server.llm.chat(HELLO, params)
    assert (smc.message.content, smc.speculation["smc"]["log_normaliser"]) == (result.text, result.smc.log_normaliser)


def test_the_prefix_cache_shows_in_the_usage_and_can_be_declined(server):
    replies = [server.complete("x" * 40, extra={"cache_prompt": reuse}) for reuse in (True, True, False)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 32, 0]


def test_metrics_follow_the_replies(server):
    names = ("generated_tokens_total", "accepted_tokens_total", "drafted_tokens_total", "first_token_seconds_count")
    before = list(map(server.metric, names))
    reply = server.complete(max_tokens=25, extra={"ignore_eos": True})
    figures = reply.choices[0].speculation
    gains = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert gains == [25, figures["accepted"], figures["drafted"], 1]
    assert server.metric("accepted_by_position_total", position="1") > 0
    assert server.http.get("/health").json()["status"] == "ok"


def test_names(server, target):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == (server.client.models.retrieve(NAME).id, 512)
    with pytest.raises(openai.NotFoundError, match="ask for 'tiny'"):
        server.chat(extra={"model": "other"})
    assert server.http.get("/v2/nothing").json()["error"]["type"] == "not_found_error"
    with serving(LLM(target, method="plain"), names=["org/first", "*"]) as served:
        assert served.chat(max_tokens=1).model == served.client.models.retrieve("org/first").id == "org/first"
        assert [model.id for model in served.client.models.list()] == ["org/first"]


def test_template_variables_come_from_the_server_and_then_the_request(target):
    options = {"chat_template": "{{ a }}{{ b }}", "chat_template_kwargs": {"a": "1", "b": "22"}}
    with serving(LLM(target, method="plain"), **options) as served:
        extras = ({}, {"chat_template_kwargs": {"b": "55555"}})
        assert [served.chat(max_tokens=1, extra=extra).usage.prompt_tokens for extra in extras] == [3, 6]


def test_other_servers_names_for_the_settings(server):
    ours = {"max_tokens": 9, "repetition_penalty": 1.7, "seed": 4, "stop": ["a"]}
    theirs = {"max_new_tokens": 9, "repeat_penalty": 1.7, "random_seed": 4, "stop_sequences": ["a"]}
    texts = [
        server.chat(extra=extra).choices[0].message.content for extra in (ours, theirs, ours | {"repeat_penalty": 9})
    ]
    assert texts[0] == texts[1] == texts[2] != server.chat(extra=ours | {"seed": 5}).choices[0].message.content


def test_tokenize_and_detokenize(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    assert post("/tokenize", prompt="é!") == {"count": 3, "max_model_len": 512, "tokens": [*"é!".encode()]}
    assert (post("/tokenize", content="ab")["tokens"], post("/tokenize", content="")["tokens"]) == ([97, 98], [])
    assert post("/detokenize", tokens=[104, 105, 258]) == dict.fromkeys(("prompt", "content"), "hi<|im_end|>")
    assert "from 0 to 258" in post("/detokenize", tokens=[1, 999])["error"]["message"]
    assert "exactly one" in post("/tokenize")["error"]["message"]


def test_the_log_probabilities_of_a_prompt(server, library):
    [result] = library.generate("Once", SamplingParams(max_tokens=2, seed=1, logprobs=1, prompt_logprobs=1))
    expected = [entry and entry.logprob for entry in (*result.prompt_logprobs, *result.logprobs)]
    fields = {"echo": True, "logprobs": 1, "seed": 1}
    assert server.complete(max_tokens=2, **fields).choices[0].logprobs.token_logprobs == expected
    chunks = server.complete(max_tokens=2, stream=True, **fields)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.token_logprobs] == expected
    [scored] = server.complete(max_tokens=0, **fields).choices
    assert (scored.text, scored.logprobs.tokens, scored.logprobs.text_offset) == ("Once", [*"Once"], [0, 1, 2, 3])
    assert (scored.logprobs.token_logprobs, scored.logprobs.top_logprobs[0]) == (expected[:4], None)

    [first, second, *_] = server.complete(max_tokens=0, extra={"prompt_logprobs": 0}).choices[0].prompt_logprobs
    assert (first, second) == (None, {str(ord("n")): {"logprob": expected[1], "rank": None, "decoded_token": "n"}})
    chat = server.chat(max_tokens=1, extra={"prompt_logprobs": 2})
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens
