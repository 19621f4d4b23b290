"""SMC-SD with the engine's other features: stops, streams, the cache, preemption, overlap and mixed batches."""

import json
import math
import re
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from engines import assert_idle, engine_of, greedy, outcome
from tiny import save_context_free_model, save_tiny_model
from transformers import AutoModelForCausalLM

from foredraft import LLM, ForedraftError, SamplingParams, SMCParams, StructuredOutputsParams
from foredraft.accept.smc import Populations
from foredraft.cli import run
from foredraft.drafters.small import kind
from foredraft.engine.smc.grid import COMMITTED
from foredraft.engine.smc.round import Round
from foredraft.ops.rows import PAGE_SIZE

PROMPTS = ["q", "a prompt that fills more than one page of the cache", "another, of middling length", "x" * 300]
LETTERS = dict.fromkeys(b"abcd", 100)


def sampled(max_tokens=40, smc=None, **fields):
    usual = {"temperature": 2.0, "seed": 1, "logit_bias": LETTERS, "max_tokens": max_tokens}
    return SamplingParams(**usual | fields, smc=SMCParams(**{"guard": 0} | (smc or {})))


def whole(result):
    return outcome(result), result.smc


@pytest.fixture(scope="module")
def llm(target, stranger):
    return LLM(target, method="smc", draft=stranger)


@pytest.fixture
def watched(llm):
    """Calls each function in the list with each running request, after every step."""
    engine, watchers = engine_of(llm), []

    def step(step=engine.step):
        step()
        engine.scheduler.pool.audit(request.table for request in engine.scheduler.running)
        for request, watch in ((request, watch) for request in engine.scheduler.running for watch in watchers):
            watch(request)

    engine.step = step
    yield watchers
    del engine.step


def test_weights_and_logprobs_are_those_of_fresh_passes_over_the_same_tokens(target, stranger, monkeypatch):
    """Through resampling, moves in both caches, penalties and truncation."""
    monkeypatch.setattr(kind, "draft_quantization", lambda _: None)
    llm, gains, increments = LLM(target, method="smc", draft=stranger), [], []
    commit, reweigh = Round.commit, Populations.reweigh

    def recorded(self, outcome):
        [request] = self.requests
        committed, start = request.tokens[:], COMMITTED + request.lag
        increments.clear()
        commit(self, outcome)
        for line, gain in zip(outcome.runs.tokens[0], increments[0][0], strict=True):
            if self.drafted and (count := np.count_nonzero(line[start:] >= 0)):
                gains.append((committed + line[COMMITTED : start + count].tolist(), count, gain))

    monkeypatch.setattr(Round, "commit", recorded)
    monkeypatch.setattr(Populations, "reweigh", lambda self, own: (increments.append(own), reweigh(self, own))[1])
    params = sampled(50, {"threshold": 0.8, "draft_tokens": 3}, frequency_penalty=0.3, top_k=3, logprobs=2)
    [result] = llm.generate([prompt := list(range(20))], params)
    models = [AutoModelForCausalLM.from_pretrained(each).requires_grad_(False) for each in (target, stranger)]

    def logprob(model, tokens, keep):
        logits = model(torch.tensor([tokens[:-1]])).logits[0, -1, 97:101]
        logits = logits - 0.3 * torch.tensor([tokens[20:-1].count(token) for token in LETTERS])
        logits = logits.where(logits >= logits.topk(keep).values[-1], -math.inf)
        return float((logits / 2).log_softmax(0)[tokens[-1] - 97])

    assert result.smc.resampling_rate > 0.3
    assert any(gain == -math.inf for *_, gain in gains)
    for tokens, count, gain in gains:
        ends = [tokens[: len(tokens) - back] for back in range(count)]
        assert gain == pytest.approx(sum(logprob(models[0], e, 3) - logprob(models[1], e, 4) for e in ends), abs=0.02)
    fresh = models[0](torch.tensor([prompt + result.token_ids])).logits[0, 19:-1].log_softmax(-1)
    for entry, token, expected in zip(result.logprobs, result.token_ids, fresh, strict=True):
        assert (entry.token_id, list(entry.top)) == (token, expected.topk(2).indices.tolist())
        assert entry.logprob == pytest.approx(float(expected[token]), abs=0.02)


def test_a_result_is_one_of_its_particles_and_says_that_it_is_approximate(llm):
    [result] = llm.generate(PROMPTS[1], sampled(smc={"particles": 6, "draft_tokens": 3}))
    particles, stats = result.smc.particles, result.stats
    assert not result.exact
    assert (result.text, result.token_ids) in [(each.text, each.token_ids) for each in particles]
    assert all(each.text.encode() == bytes(each.token_ids) and len(each.text) == 40 for each in particles)
    assert (len(particles), sum(each.weight for each in particles)) == (6, pytest.approx(1))
    assert 1 < result.smc.effective_sample_size < 6
    assert (stats.steps, stats.tokens_per_step, stats.accepted_by_position) == (10, 3.9, [10, 10, 10])
    assert stats.accepted == 30 < stats.drafted < 6 * 30  # particles that agree share a row


@pytest.mark.parametrize(
    "settings",
    [{"overlap": True}, {"cache_tokens": 560}, {"cache_tokens": 560, "overlap": True}, {"threads": 1}],
    ids=str,
)
def test_a_seed_repeats_in_any_batch_beside_exact_requests(llm, target, stranger, settings):
    shapes = [{"particles": 3, "draft_tokens": 2}, {"power": 2, "threshold": 1}, {"threshold": 0}, {"particles": 1}]
    params = [sampled(45, {"max_lag": 20} | shape, seed=seed, logprobs=1) for seed, shape in enumerate(shapes)]
    exact = [greedy(30), SamplingParams(seed=2, max_tokens=30, speculate=False)]
    alone = [whole(*llm.generate(*pair)) for pair in zip(PROMPTS, params, strict=True)]
    alone += map(whole, LLM(target, method="plain").generate(PROMPTS[:2], exact))
    other = LLM(target, method="smc", draft=stranger, **settings)
    timeline = other._runtime.start_timeline()
    for _ in ("cold", "warm"):
        results = other.generate([*PROMPTS, *PROMPTS[:2]], [*params, *exact])
        assert list(map(whole, results)) == alone
    assert [result.exact for result in results] == [False] * 4 + [True] * 2
    assert (engine_of(other).scheduler.preemptions > 0) == ("cache_tokens" in settings)
    if settings == {"overlap": True}:
        assert max(len(span.requests) for span in timeline if span.name == "verify") < 6
    assert_idle(other)


def test_samples_and_seeds_differ(llm):
    texts = [result.text for seed in (1, 2) for result in llm.generate(PROMPTS[1], sampled(n=3, seed=seed))]
    assert len(set(texts)) == 6


def test_what_it_leaves_in_the_prefix_cache_is_what_plain_decoding_would(llm, target):
    [first] = llm.generate(PROMPTS[1], sampled(70, {"threshold": 1}))
    [warm], [cold] = (
        each.generate(PROMPTS[1] + first.text, greedy(8, logprobs=1)) for each in (llm, LLM(target, method="plain"))
    )
    assert warm.stats.cached_tokens > len(PROMPTS[1]) + 50
    assert outcome(warm) == outcome(cold)


@pytest.mark.parametrize(
    "fields", [{"stop": ["ab", "ddc"]}, {"stop_token_ids": [100]}, {"stop": "ab", "min_tokens": 9}]
)
def test_each_particle_ends_at_its_own_first_stop_or_limit(llm, fields):
    stop = fields.get("stop", "d")
    pattern, reasons = re.compile("|".join([stop] if isinstance(stop, str) else stop)), set()
    for result in llm.generate(PROMPTS[0], sampled(12, n=30, logprobs=0, **fields)):
        assert len(result.logprobs) == len(result.token_ids)
        for each in (result, *result.smc.particles):
            spelt = bytes(each.token_ids).decode()
            found = pattern.search(spelt, max(0, fields.get("min_tokens", 0) - 1))
            expected = (spelt[: found.start()], found.end(), "stop") if found else (spelt, 12, "length")
            assert (each.text, len(spelt), each.finish_reason) == expected
            reasons.add(each.finish_reason)
    assert "stop" in reasons
    assert_idle(llm)


def test_tokens_after_a_stop_or_the_limit_carry_no_weight(tmp_path):
    target, draft = (save_context_free_model(tmp_path / str(p), [p, 1 - p]) for p in (0.25, 0.5))
    params = SamplingParams(
        n=50, seed=0, max_tokens=4, stop="\x00", smc=SMCParams(guard=0, particles=1, draft_tokens=8)
    )
    for result in LLM(target, method="smc", draft=draft).generate("q", params):
        gain = sum(math.log((0.5, 1.5)[token]) for token in result.token_ids[1:])
        assert result.smc.log_normaliser == pytest.approx(gain, abs=1e-5)


def test_every_particle_follows_the_grammar(llm):
    grammar = StructuredOutputsParams(regex=r"\[(x|y)(,[0-9]{1,3}){2,4}\]")
    for result in llm.generate(PROMPTS[:2], sampled(60, n=4, logit_bias=None, structured_outputs=grammar)):
        assert result.smc.fallbacks == 0
        assert all(re.fullmatch(grammar.regex, each.text) for each in (result, *result.smc.particles))


def test_when_every_draft_is_ruled_out_the_target_goes_on_alone(llm, target):
    [result] = llm.generate(PROMPTS[1], sampled(20, top_k=1, logit_bias=None, ignore_eos=True))
    assert result.token_ids == LLM(target, method="plain").generate(PROMPTS[1], greedy(20))[0].token_ids
    assert result.smc.fallbacks >= 15
    json.dumps(asdict(result), allow_nan=False)


@pytest.mark.parametrize("max_lag", [0, 7, 512])
def test_the_stream_is_final_and_lags_by_no_more_than_asked(llm, watched, max_lag):
    lags = []
    watched.append(lambda request: lags.append(int((request.particles.tokens >= 0).sum(1).max()) - COMMITTED))
    params = sampled(
        60, {"threshold": 0, "max_lag": max_lag}, logit_bias=dict.fromkeys("é€b".encode(), 100), stop="bbbbb"
    )
    pieces = list(llm.stream(PROMPTS[0], params))
    result = pieces[-1].result
    assert "".join(piece.text for piece in pieces) == result.text == llm.generate(PROMPTS[0], params)[0].text
    assert [token for piece in pieces for token in piece.token_ids] == result.token_ids
    assert sum(len(piece.token_ids) for piece in pieces if piece.from_draft) == result.stats.accepted
    assert max(lags) <= max_lag
    assert (result.smc.collapses > 0, max(lags) > 40) == (max_lag < 60, max_lag > 60)


def test_memory_is_the_prompt_and_the_distinct_tails(llm, watched):
    held = []

    def watch(request):
        tokens, slots = (each[:, COMMITTED:].tolist() for each in request.particles[:2])
        distinct = {
            (tuple(path[: at + 1]), own[at]) for path, own in zip(tokens, slots, strict=True) for at in range(len(path))
        }
        assert len({path for path, _ in distinct}) == len(distinct)
        assert sorted(slot - COMMITTED for _, slot in distinct) == list(range(len(distinct)))
        held.append(request.table.capacity - len(request.tokens) - len(distinct))

    watched.append(watch)
    llm.generate(PROMPTS[3], sampled(100, {"particles": 16, "draft_tokens": 2}))
    assert len(held) > 30
    assert max(held) < 16 * 3 + PAGE_SIZE  # room for one round


def test_all_particles_are_one_sequence_in_one_pass_a_round(llm, monkeypatch):
    """The kernels read a sequence's cache once for its adjacent rows."""
    target, passes = engine_of(llm).target, []
    monkeypatch.setattr(target, "forward", lambda rows, run=target.forward: (passes.append(rows), run(rows))[1])
    [result] = llm.generate(PROMPTS[2], sampled(21, {"particles": 8, "draft_tokens": 4}))
    assert len(passes) == 5 == 1 + result.stats.steps
    assert all(len(rows.tables) == 1 and 5 < len(rows.tokens) <= 8 * 5 for rows in passes[1:])


@pytest.mark.parametrize("particles", [1, 4])
def test_a_round_of_three_drafts_takes_three_passes_of_the_drafter(llm, monkeypatch, particles):
    decoder, passes = llm._runtime.particle_drafter.model.decoder, []
    monkeypatch.setattr(decoder, "run", lambda rows, run=decoder.run: (passes.append(rows), run(rows))[1])
    [result] = llm.generate(PROMPTS[0], sampled(41, {"particles": particles, "draft_tokens": 3, "max_lag": 0}))
    assert len(passes) == 3 * result.stats.steps == 30


def test_many_large_requests_take_turns(llm, monkeypatch):
    target, sizes = engine_of(llm).target, []
    monkeypatch.setattr(target, "forward", lambda r, run=target.forward: (sizes.append(len(r.tokens)), run(r))[1])
    params = sampled(10, {"particles": 64, "draft_tokens": 8}, n=4, temperature=99, logit_bias=None, ignore_eos=True)
    assert [len(result.token_ids) for result in llm.generate(PROMPTS[0], params)] == [10] * 4
    assert 400 < max(sizes) <= 1024


def test_a_lone_survivor_is_copied_whatever_the_threshold(llm):
    [result] = llm.generate(PROMPTS[1], sampled(80, {"particles": 2, "draft_tokens": 1}, top_k=2))
    assert result.smc.resampling_rate > 0.1


def test_a_stream_survives_an_interrupt_in_its_round_in_a_full_cache(target, stranger, monkeypatch):
    llm, params = LLM(target, method="smc", draft=stranger, cache_tokens=128), sampled(None, {"max_lag": 0})
    [expected], stream, tokens = llm.generate("q", params), llm.stream("q", params), []
    while len(tokens) < len(expected.token_ids) - 5:
        tokens += next(stream).token_ids

    def interrupt(rows):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine_of(llm).target, "forward", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("another", greedy(1))
    assert tokens + [token for piece in stream for token in piece.token_ids] == expected.token_ids
    assert_idle(llm)


def test_an_abort_frees_the_pages(llm):
    stream = llm.stream(PROMPTS[3], sampled(150))
    assert len([next(stream) for _ in range(4)]) == 4
    stream.close()
    assert_idle(llm)


def test_without_its_drafter_it_goes_on_with_the_targets_tokens(target, stranger, tmp_path, caplog):
    short = LLM(target, method="smc", draft=save_tiny_model(tmp_path, seed=2, max_position_embeddings=40))
    [result] = short.generate(PROMPTS[2], sampled(40))
    assert (len(result.token_ids), 0 < result.stats.accepted < 13) == (40, True)
    assert_idle(short)
    failing = LLM(target, method="smc", draft=stranger, draft_tokens=4)
    drafter, calls = failing._runtime.particle_drafter, iter(range(99))
    drafter.propose = lambda *parts, propose=drafter.propose: (propose(*parts), 1 / (next(calls) % 2))[0]
    [result] = failing.generate(PROMPTS[2], sampled(37))
    assert (len(result.token_ids), result.stats.steps) == (37, 12)
    assert "ZeroDivisionError" in caplog.text
    assert_idle(failing, drafter_failed=True)


def test_who_gets_particles(target, stranger, caplog):
    params = SamplingParams(max_tokens=13, seed=0, ignore_eos=True)
    llm, auto = (LLM(target, method=method, draft=stranger, draft_tokens=2) for method in ("smc", "auto"))
    [default], [asked], [unasked] = (
        llm.generate("q", params),
        *(auto.generate("q", replace(params, smc=s)) for s in (SMCParams(), None)),
    )
    assert (default.smc.replaced is not None, len(default.stats.drafted_by_position)) == (True, 2)
    assert whole(asked) == whole(default)
    assert (unasked.exact, unasked.smc) == (True, None)
    assert not caplog.records
    [exact], [plain] = (each.generate("q", greedy(13, smc=SMCParams())) for each in (llm, LLM(target, method="plain")))
    assert (exact.exact, exact.smc, exact.token_ids) == (True, None, plain.token_ids)
    assert "greedy request is decoded exactly" in caplog.text


def test_a_reply_ends_where_the_cache_could_no_longer_hold_its_particles(target, stranger):
    llm = LLM(target, method="smc", draft=stranger, draft_tokens=4, cache_tokens=128)
    [result] = llm.generate("q", sampled(None, {"max_lag": 10, "threshold": 0}))
    assert (len(result.token_ids), result.finish_reason) == (128 - 4 * 15 - 1, "length")
    with pytest.raises(ForedraftError, match="raise cache_tokens, or lower particles"):
        llm.generate("q", sampled(None))
    assert_idle(llm)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: SMCParams(particles=0), "particles must be an integer from 1 to 64"),
        (lambda _: SMCParams(particles=64, draft_tokens=9), "at most 576"),
        (lambda _: SMCParams(threshold=1.5), "threshold"),
        (lambda _: SMCParams(power=0), "power"),
        (lambda _: SMCParams(power=np.nan), "power"),
        (lambda _: SMCParams(max_lag=-1), "max_lag"),
        (lambda _: SMCParams(guard=1.1), "guard"),
        (lambda _: SMCParams(guard=0.5, power=2), "only without a guard"),
        (lambda _: SMCParams(power=2), "power applies only without a guard"),
        (lambda _: SMCParams(threshold=1), "threshold applies only without a guard"),
        (lambda _: SMCParams(max_lag=32), "max_lag applies only without a guard"),
        (lambda _: SamplingParams(smc={"particles": 2}), "an SMCParams"),
        (lambda _: SamplingParams(smc=SMCParams(), speculate=False), "drop smc"),
        (lambda target: LLM(target, method="smc"), "No drafter is known"),
        (lambda target: LLM(target, method="smc", draft=target, acceptance="rejection"), "not smc"),
        (lambda target: LLM(target, method="lookup").generate("q", sampled()), "needs a small model"),
    ],
)
def test_refusals(target, make, words):
    with pytest.raises(ForedraftError, match=words):
        make(target)


def test_the_command_line(target, stranger, capsys):
    command = ["generate", "q", "-m", str(target), "--method", "smc", "--draft", str(stranger), "--max-tokens", "9"]
    command += ["--seed", "0"]  # With a few seeds, the sampling defaults rule some particles out.
    assert run([*command, "--particles", "3", "--smc-guard", "0", "--smc-power", "2", "--ignore-eos", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["exact"], len(result["smc"]["particles"])) == (False, 3)
    assert run(command) == 0
    assert "approximate" in capsys.readouterr().err
