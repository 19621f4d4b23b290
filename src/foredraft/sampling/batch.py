"""Samples for all the rows of a pass at once, under every setting of each row's request."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from foredraft.ops.arrays import HOST, Array, Floats
from foredraft.ops.protocol import Backend
from foredraft.results import TokenLogprobs
from foredraft.sampling.distribution import Distribution, HostDistributions
from foredraft.sampling.protocol import BatchSampler, Logprobs, Paths, Ranked
from foredraft.sampling.sampler import Sampler


def batch_sampler(samplers: Sequence[Sampler], backend: Backend, vocab_size: int, depth: int) -> BatchSampler:
    """The samplers as they stand now, for paths of up to `depth` tokens. One may be listed twice, as padding."""
    if backend.arrays.on_host:
        return HostSampler(samplers, vocab_size)
    from foredraft.sampling.device import device_sampler  # This imports PyTorch.

    return device_sampler(samplers, backend.arrays, vocab_size, depth)


class HostSampler:
    """The `BatchSampler` of the back ends whose logits are on the host, where it pays to skip rows."""

    reads_paths = False

    def __init__(self, samplers: Sequence[Sampler], vocab_size: int) -> None:
        self._samplers = samplers
        self._vocab_size = vocab_size

    def top_k(
        self, logits: Array, paths: Paths, count: int, inverse_temperature: float = 1.0, vocabulary: Array | None = None
    ) -> Ranked:
        ranked = Ranked(HOST.full((len(logits), count), -1), HOST.full((len(logits), count), 0.0))
        if vocabulary is None and logits.shape[1] < self._vocab_size:
            vocabulary = np.arange(logits.shape[1])
        is_whole = vocabulary is None or vocabulary.min() >= 0
        for row, (sampler, path) in enumerate(self._rows(paths)):
            own = vocabulary if vocabulary is None or vocabulary.ndim == 1 else vocabulary[row]
            if own is None:
                tokens, probs = sampler.guess(logits[row, : self._vocab_size], path, count, inverse_temperature)
            elif sampler.is_argmax and is_whole:  # No setting or noise needs the tokens' ids.
                columns, probs = sampler.guess(logits[row], path, count, inverse_temperature)
                tokens = own[columns]
            else:
                tokens, probs = sampler.guess(self._spread(logits[row], own), path, count, inverse_temperature)
            ranked.tokens[row, : len(probs)], ranked.probs[row, : len(probs)] = tokens, probs
        return ranked

    def draw(self, logits: Array, paths: Paths, parents: Array) -> Array:
        drawn: list[int] = []
        for row, (request, path, parent) in enumerate(zip(*(each.tolist() for each in (*paths, parents)), strict=True)):
            is_taken = parent < 0 or (drawn[parent] >= 0 and drawn[parent] == (_tokens(path) or [-1])[-1])
            drawn.append(self._samplers[request].distribution(logits[row], _tokens(path)).draw() if is_taken else -1)
        return np.array(drawn, np.int64)

    def distributions(self, logits: Array, paths: Paths, *, truncated: bool = True) -> HostDistributions:
        @cache
        def of_row(row: int) -> Distribution:
            own, path = logits[row, : self._vocab_size], _tokens(paths.tokens[row].tolist())
            own = own if len(own) == self._vocab_size else self._spread(own, np.arange(len(own)))
            return self._samplers[int(paths.requests[row])].distribution(own, path, truncated=truncated)

        return HostDistributions(of_row)

    def logprobs(self, logits: Array, rows: Array, requests: Array, tokens: Array) -> Logprobs | None:
        counts = [sampler.params.logprobs for sampler in self._samplers]
        if (most := max((count for count in counts if count is not None), default=None)) is None:
            return None
        shape, found = (len(rows), most), dict[tuple[int, int], TokenLogprobs]()
        result = Logprobs(np.zeros(len(rows), np.float32), np.full(shape, -1), np.zeros(shape, np.float32))
        for index, (row, request, token) in enumerate(
            zip(rows.tolist(), requests.tolist(), tokens.tolist(), strict=True)
        ):
            if token >= 0 and (count := counts[request]) is not None:
                own = found.get((row, token)) or self._samplers[request].logprobs(logits[row], token, count)
                found[row, token] = own
                result.chosen[index] = own.logprob
                result.top_tokens[index, : len(own.top)] = list(own.top)
                result.top[index, : len(own.top)] = list(own.top.values())
        return result

    def _rows(self, paths: Paths) -> list[tuple[Sampler, list[int]]]:
        pairs = zip(paths.requests.tolist(), paths.tokens.tolist(), strict=True)
        return [(self._samplers[request], _tokens(path)) for request, path in pairs]

    def _spread(self, logits: Floats, vocabulary: Array) -> Floats:
        whole = np.full(self._vocab_size + 1, -np.inf, np.float32)  # The extra entry takes those to ignore.
        whole[vocabulary] = logits
        return whole[:-1]


def _tokens(path: list[int]) -> list[int]:
    return [token for token in path if token >= 0]
