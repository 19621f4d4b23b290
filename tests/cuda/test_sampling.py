"""The GPU's `BatchSampler`, against the host's."""

import numpy as np
import pytest
from vocabularies import byte_level

from foredraft import SamplingParams, StructuredOutputsParams
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cuda.kernels import truncate
from foredraft.ops.noise import gumbel_noise
from foredraft.sampling.batch import batch_sampler
from foredraft.sampling.protocol import Paths
from foredraft.sampling.sampler import Sampler
from foredraft.sampling.structured.compiler import Grammars
from foredraft.sampling.structured.spec import GrammarSpec

HOST = CpuBackend(1)
SETTINGS = {
    "temperature": [0, 0.7, 1.3],
    "min_p": [0, 0, 0.05],
    "top_k": [0, 0, 20],
    "top_p": [1, 1, 0.8],
    "repetition_penalty": [1, 1, 1.5, 0.7],
    "frequency_penalty": [0, 0, 0.6],
    "presence_penalty": [0, 0, -0.4, 1.5],
    "logit_bias": [None, None, {1: 2.5, 7: -3, 40: 9}],
    "min_tokens": [0, 0, 6],
    "logprobs": [None, 0, 3],
}


def sampler(seed=0, prompt=(0,), reply=(), stop_tokens=(2, 3), grammar=None, **fields):
    params = SamplingParams(**{"temperature": 0} | fields)
    made = Sampler(params, prompt, seed=seed, index=0, stop_tokens=stop_tokens, grammar=grammar, backend=HOST)
    for token in reply:
        made.advance(token)
    return made


def random_request(rng):
    fields = {name: values[rng.integers(len(values))] for name, values in SETTINGS.items()}
    return fields | {"seed": int(rng.integers(1000)), "prompt": rng.integers(12, size=4).tolist()}


def random_batch(seed, width, requests=5, rows=9):
    """The first twelve tokens are likely, and are the ones that the settings name."""
    rng = np.random.default_rng(seed)
    samplers = [sampler(reply=rng.integers(12, size=4).tolist(), **random_request(rng)) for _ in range(requests)]
    logits = rng.normal(0, 2, (rows, width)).astype(np.float32)
    logits[:, :12] += 5
    return samplers, logits, Paths(rng.integers(requests, size=rows), rng.integers(-6, 12, (rows, 4)).clip(-1))


def roots(count):
    return Paths(np.arange(count), np.zeros((count, 0), np.int64))


def _call(batch, method, *arguments):
    return (getattr(batch, method)(*arguments),)


def call(backend, samplers, vocab_size, method, *arguments):
    batch = batch_sampler(samplers, backend, vocab_size, 4)
    return backend.launch(_call, batch, method, *arguments, capture=not batch.reads_paths)[0].read()


@pytest.fixture(scope="module")
def gpu(cuda):
    return cuda()


def assert_same_ranking(gpu, samplers, vocab_size, *arguments):
    ours, expected = (call(each, samplers, vocab_size, "top_k", *arguments) for each in (gpu, HOST))
    assert ours.tokens.tolist() == expected.tokens.tolist()
    assert ours.probs == pytest.approx(expected.probs, abs=1e-4)


@pytest.mark.parametrize(("seed", "width"), list(enumerate([50, 300, 2048, 5000, 300, 300])))
def test_any_mix_of_settings_ranks_and_draws_as_on_the_host(gpu, seed, width):
    samplers, logits, paths = random_batch(seed, width)
    assert_same_ranking(gpu, samplers, width, logits, paths, 5, 1.5)
    ours, expected = (call(each, samplers, width, "draw", logits, paths, np.full(9, -1)) for each in (gpu, HOST))
    assert ours.tolist() == expected.tolist()


@pytest.mark.parametrize("width", [1, 5, 49_152])
def test_plain_draws_of_any_width(gpu, width):
    samplers = [sampler(seed, temperature=heat) for seed, heat in enumerate([0, 0.7, 50])]
    logits = np.random.default_rng(width).normal(0, 3, (3, width)).astype(np.float32)
    assert_same_ranking(gpu, samplers, width, logits, roots(3), 7, 1.5)


@pytest.mark.parametrize("shape", [(60,), (9, 60)], ids=["shared", "for each row"])
def test_a_draft_vocabulary_has_the_noise_and_the_settings_of_its_tokens(gpu, shape):
    samplers, logits, paths = random_batch(7, 60)
    vocabulary = np.random.default_rng(0).permuted(np.broadcast_to(np.arange(70), (*shape[:-1], 70)), axis=-1)[..., :60]
    assert_same_ranking(gpu, samplers, 70, logits, paths, 6, 1.0, np.where(vocabulary % 9 == 8, -1, vocabulary))


@pytest.mark.parametrize("vocab_size", [45, 80])
def test_a_drafter_may_have_more_or_fewer_logits_than_the_target(gpu, vocab_size):
    samplers, logits, paths = random_batch(8, 60)
    logits[:, 50] = 20
    assert_same_ranking(gpu, samplers, vocab_size, logits, paths, 4)


def test_a_row_has_the_same_bits_alone_and_after_advancing_along_its_path(gpu):
    rng = np.random.default_rng(0)
    requests = [random_request(rng) for _ in range(6)] + [{}, {"temperature": 1}]
    _, logits, paths = random_batch(0, 2500, 8, 8)
    together = call(
        gpu, [sampler(**each) for each in requests], 2500, "top_k", logits, roots(8)._replace(tokens=paths.tokens), 3
    )
    for row, (request, path) in enumerate(zip(requests, paths.tokens, strict=True)):
        advanced = sampler(reply=path[path >= 0].tolist(), **request)
        alone = call(gpu, [advanced], 2500, "top_k", logits[row : row + 1], roots(1), 3)
        assert [each[0].tolist() for each in alone] == [each[row].tolist() for each in together]


def test_cached_keys_follow_the_position(gpu):
    own, logits = sampler(temperature=1), np.zeros((1, 300), np.float32)
    for _ in range(7):
        (token,) = call(gpu, [own], 300, "draw", logits, roots(1), np.full(1, -1))
        assert token == own.distribution(logits[0]).draw()
        own.advance(token)


def test_the_noise_is_the_references(gpu):
    """With flat logits, the whole order is that of the noise, and the probabilities give its values."""
    own = sampler(temperature=1)
    noise = gumbel_noise(int.from_bytes(own.keys(1)), range(300))
    (tokens,), (probs,) = call(gpu, [own], 300, "top_k", np.zeros((1, 300), np.float32), roots(1), 300)
    assert tokens.tolist() == np.argsort(-noise).tolist()
    assert np.log(probs) - np.log(probs[0]) == pytest.approx(noise[tokens] - noise.max(), abs=1e-4)


@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "tied"])
def test_truncates_as_the_host_does(gpu, rounded, monkeypatch):
    """The kernel's sizes are so small that rows take turns, lists span blocks, and one top_k exceeds the lanes."""
    monkeypatch.setattr(truncate, "_BLOCK", 256)
    monkeypatch.setattr(truncate, "_PROGRAMS", 7)
    cuts = [(min_p, top_k, top_p) for min_p in (0, 0.05) for top_k in (1, 20, 300, 10**30) for top_p in (1, 0.9, 0.01)]
    samplers = [sampler(temperature=0.8, min_p=a, top_k=b, top_p=c) for a, b, c in [*cuts, (1, -1, 0.5)]]
    samplers += [sampler(temperature=heat, min_p=1e-300, top_p=0.5) for heat in (0, 1e-6, 1e3)]
    logits = np.random.default_rng(0).normal(-1, 2, (len(samplers), 700)).astype(np.float32)
    logits = logits.round() if rounded else logits
    assert_same_ranking(gpu, samplers, 700, logits, roots(len(samplers)), 30, 1e-3)


def test_the_lowest_id_wins_a_tie_across_blocks(gpu):
    logits = np.zeros((1, 5000), np.float32)
    logits[0, [4500, 70, 2050]] = 1
    assert call(gpu, [sampler()], 5000, "top_k", logits, roots(1), 5).tokens.tolist() == [[70, 2050, 4500, 0, 1]]


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 1}, {"temperature": 1, "min_p": 0.1, "top_k": 5, "top_p": 0.5, "presence_penalty": 1}],
)
def test_impossible_tokens_are_never_listed(gpu, fields):
    logits = np.array([[-np.inf, np.nan] * 1500] * 2, np.float32)
    logits[1, 2077] = -1e30
    tokens, probs = call(gpu, [sampler(**fields)] * 2, 3000, "top_k", logits, roots(2), 2)
    assert (tokens.tolist(), probs.tolist()) == ([[-1, -1], [2077, -1]], [[0, 0], [1, 0]])


def test_logprobs_are_those_of_the_raw_logits(gpu):
    _, logits, _ = random_batch(0, 2500)
    samplers = [sampler(logprobs=count, temperature=2, top_k=1, presence_penalty=2) for count in (None, 0, 2, 5)]
    arguments = logits, np.array([8, 0, 3, 3, 5]), np.array([0, 1, 2, 3, 3]), np.array([4, 2400, 1, 9, -1])
    ours, expected = (call(each, samplers, 2500, "logprobs", *arguments) for each in (gpu, HOST))
    for own, other in zip(ours, expected, strict=True):
        assert own == pytest.approx(other, abs=1e-5)
    assert call(gpu, samplers[:1], 2500, "logprobs", *arguments) is None


def _answers(batch, logits, paths, truncated, rows, tokens, keys, powers):
    each = batch.distributions(logits, paths, truncated=truncated)
    likely = each.top_k(rows[:, 0], 3, 0.5)
    return (
        *(each.draw(rows), each.draw(rows, keys, powers), each.draw_among(rows[:, 0], likely.tokens[:, 1:]), *likely),
        *(each.logprob(rows, tokens), each.log_power_sum(rows, powers)),
    )


@pytest.mark.parametrize("truncated", [False, True])
def test_distributions_give_the_hosts_answers(gpu, truncated):
    rng, (_, logits, paths) = np.random.default_rng(1), random_batch(1, 300)
    samplers = [sampler(**random_request(rng) | {"temperature": 0.8, "top_k": 4 + each}) for each in range(5)]
    rows, tokens, powers = rng.integers(-1, 9, (8, 4)), rng.integers(-1, 12, (8, 4)), rng.uniform(0.5, 3, (8, 1))
    inputs = logits, paths, truncated, rows, tokens, rng.integers(-(2**63), 2**63, (8, 4)), powers.astype(np.float32)
    ours, expected = (each.launch(_answers, batch_sampler(samplers, each, 300, 4), *inputs) for each in (gpu, HOST))
    for own, other in zip(ours, expected, strict=True):
        assert own.read() == pytest.approx(other.read(), abs=1e-4)


def test_a_grammar_masks_each_row_after_its_path(gpu, tmp_path):
    grammars = Grammars(byte_level(tmp_path), 300, {256})
    grammar = grammars.start(GrammarSpec(structure=vars(StructuredOutputsParams(regex="[ab][cd]?"))))
    samplers = [sampler(grammar=grammar, stop_tokens=[256], min_tokens=count) for count in (0, 9)] + [sampler()]
    steps = [[-1, -1], [-1, ord("a")], [ord("b"), ord("c")]]
    paths = Paths(np.arange(3).repeat(3), np.array(steps * 3))
    logits = np.zeros((9, 300), np.float32)
    logits[:, [ord("b"), ord("d"), 256, 299]] = 1, 2, 3, 4
    drawn = call(gpu, samplers, 300, "draw", logits, paths, np.full(9, -1))
    assert drawn.tolist() == [ord("b"), 256, 256, ord("b"), ord("d"), 256, 299, 299, 299]


def test_growing_replies_and_other_values_share_a_graph(gpu, captures):
    _, logits, _ = random_batch(0, 50, rows=2)
    for length in range(1, 40, 8):
        samplers = [sampler(length, reply=range(length), temperature=length, presence_penalty=1), sampler()]
        assert_same_ranking(gpu, samplers, 50, logits, roots(2), 2)
    assert len(captures) == 1


def test_suppressed_tokens_are_not_drawn_and_need_no_host(gpu):
    params, logits = SamplingParams(temperature=0), np.float32([[0, 3, 1, 2]])
    made = Sampler(params, [0], seed=0, index=0, stop_tokens=(), grammar=None, backend=HOST, suppressed=[1, 3])
    assert not batch_sampler([made], gpu, 4, 4).reads_paths
    assert call(gpu, [made], 4, "draw", logits, roots(1), np.full(1, -1)).tolist() == [2]
