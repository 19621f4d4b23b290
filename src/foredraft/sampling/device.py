"""The `BatchSampler` of a GPU. It is a tuple of arrays, so a launch uploads it and a graph can hold its methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.cuda.kernels.adjust import adjust
from foredraft.ops.cuda.kernels.rank import rank
from foredraft.ops.cuda.kernels.truncate import find_floors
from foredraft.ops.cuda.layout.buckets import capacity
from foredraft.sampling.device_distribution import DeviceDistributions
from foredraft.sampling.protocol import Logprobs, Paths, Ranked
from foredraft.sampling.sampler import Sampler

_LEAST_ENTRIES = 4096
_LOGPROB_WIDTHS = 1, 5, 20


class Settings(NamedTuple):
    """The rows of `DeviceSampler.settings`."""

    temperature: Array
    min_p: Array
    top_k: Array
    top_p: Array
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array
    logprobs: Array
    """How many alternatives the request wants, or -1 if it wants no log-probabilities."""


@dataclass(frozen=True)
class _Grammars:
    """The samplers, for work that is not captured. All instances are equal, so that they share their other graphs."""

    samplers: Sequence[Sampler] = field(compare=False)


class DeviceSampler(NamedTuple):
    settings: Array
    """[fields of `Settings`, requests]"""
    keys: Array
    """[requests, depth + 1]: the noise key after a path of each length."""
    tokens_before_stop: Array
    """[requests]"""
    entries: Array | None
    """Those of all the requests' `Edits`, padded to one of a few lengths. None if no setting changes single logits."""
    bounds: Array
    """[requests + 1]: where each request's entries start."""
    edits_guesses: bool
    truncates: bool
    logprob_width: int
    """0 if no request wants log-probabilities."""
    vocab_size: int
    grammars: _Grammars | None
    xp: Arrays

    @property
    def reads_paths(self) -> bool:
        return self.grammars is not None

    def top_k(
        self, logits: Array, paths: Paths, count: int, inverse_temperature: float = 1.0, vocabulary: Array | None = None
    ) -> Ranked:
        return self._processed(logits, paths, vocabulary, constrained=False).top_k(None, count, inverse_temperature)

    def draw(self, logits: Array, paths: Paths, parents: Array) -> Array:
        return self._processed(logits, paths).top_k(None, 1, 1.0).tokens[:, 0]

    def distributions(self, logits: Array, paths: Paths, *, truncated: bool = True) -> DeviceDistributions:
        return self._processed(logits, paths, truncated=truncated)

    def logprobs(self, logits: Array, rows: Array, requests: Array, tokens: Array) -> Logprobs | None:
        if not self.logprob_width:
            return None
        counts = Settings(*self.settings).logprobs[requests]
        is_wanted, zeros = (tokens >= 0) & (counts >= 0), torch.zeros_like(counts)
        rows = torch.where(is_wanted, rows, -1)
        top = rank(logits, rows, zeros, zeros + 1, self.logprob_width, rows=rows)  # At temperature 0 any key will do.
        best, best_logprob = top.scores[:, :1], top.probs[:, :1].log()
        chosen = logits[rows, tokens][:, None] - best + best_logprob
        is_listed = (self.xp.arange(self.logprob_width) < counts[:, None]) & (top.tokens >= 0)
        return Logprobs(
            torch.where(is_wanted, chosen[:, 0], 0),
            torch.where(is_listed, top.tokens, -1),
            torch.where(is_listed, top.scores - best + best_logprob, 0),
        )

    def _processed(
        self, logits: Array, paths: Paths, vocabulary: Array = None, *, constrained: bool = True, truncated: bool = True
    ) -> DeviceDistributions:
        if vocabulary is None:
            logits = logits[:, : self.vocab_size]
        else:
            vocabulary = vocabulary.contiguous().expand(logits.shape)
        settings, lengths = self.settings.index_select(1, paths.requests), (paths.tokens >= 0).sum(1)
        logits = self._adjusted(logits, paths, vocabulary, settings, lengths, constrained)
        floors = find_floors(logits, vocabulary, settings[:4]) if truncated and self.truncates else None
        keys = self.keys[paths.requests, lengths.clamp(max=self.keys.shape[1] - 1)]
        return DeviceDistributions(logits, vocabulary, floors, keys, settings[0])

    def _adjusted(
        self, logits: Array, paths: Paths, vocabulary: Array | None, settings: Array, lengths: Array, constrained: bool
    ) -> Array:
        if self.entries is None or not (constrained or self.edits_guesses):
            return logits
        too_early, mask_rows, masks = lengths < self.tokens_before_stop[paths.requests], None, None
        if constrained and self.grammars:
            too_early, mask_rows, masks = self._constraints(self.grammars.samplers, paths)
        return adjust(
            logits,
            vocabulary,
            *paths,
            entries=self.entries,
            bounds=self.bounds,
            penalties=settings[4:7],
            too_early=too_early,
            masks=masks,
            mask_rows=mask_rows,
            vocab_size=self.vocab_size,
        )

    def _constraints(self, samplers: Sequence[Sampler], paths: Paths) -> Sequence[Array]:
        """Read the paths, and upload `adjust`'s `too_early`, `mask_rows` and `masks` together."""
        rows = self.xp.read(torch.cat([paths.requests[:, None], paths.tokens], 1)).tolist()
        found = [samplers[request].constraints([token for token in path if token >= 0]) for request, *path in rows]
        distinct = {id(allowed): allowed for allowed, _ in found if allowed is not None}
        places = {key: place for place, key in enumerate(distinct)}
        masks = np.zeros((max(1, len(distinct)), -(-self.vocab_size // 32) * 4), np.uint8)
        for mask, allowed in zip(masks, distinct.values(), strict=False):
            mask[: -(-len(allowed) // 8)] = np.packbits(allowed, bitorder="little")
        heads = [early for _, early in found] + [places.get(id(allowed), -1) for allowed, _ in found]
        packed = self.xp.upload(np.concatenate([np.array(heads, np.int32), masks.view(np.int32).ravel()]))
        return packed[: len(rows)], packed[len(rows) : 2 * len(rows)], packed[2 * len(rows) :]


def device_sampler(samplers: Sequence[Sampler], xp: Arrays, vocab_size: int, depth: int) -> DeviceSampler:
    """The samplers' records in NumPy's arrays."""
    count = len(samplers)
    settings = np.frombuffer(b"".join([each.settings for each in samplers]), np.float32).reshape(count, -1).T.copy()
    keys = np.frombuffer(b"".join([each.keys(depth + 1) for each in samplers]), ">i8").reshape(count, -1)
    fields, parts = Settings(*settings), [each.edits.entries for each in samplers]
    bounds = [0, *accumulate(map(len, parts))]
    is_constrained = any(each.is_constrained(depth) for each in samplers)
    entries = None
    if bounds[-1] or is_constrained or (settings[4] != 1).any() or settings[5:7].any():
        entries = np.zeros((capacity(bounds[-1], _LEAST_ENTRIES), 4), np.float32)
        np.concatenate(parts, out=entries[: bounds[-1]])
    most = int(fields.logprobs.max())
    return DeviceSampler(
        settings=settings,
        keys=keys.astype(np.int64),
        tokens_before_stop=np.array([each.tokens_before_stop for each in samplers]),
        entries=entries,
        bounds=np.array(bounds),
        edits_guesses=any(each.edits_guesses for each in samplers),
        truncates=bool(((fields.min_p > 0) | (fields.top_k > 0) | (fields.top_p < 1)).any()),
        logprob_width=0 if most < 0 else next((width for width in _LOGPROB_WIDTHS if width >= most), most),
        vocab_size=vocab_size,
        grammars=_Grammars(samplers) if is_constrained else None,
        xp=xp,
    )
