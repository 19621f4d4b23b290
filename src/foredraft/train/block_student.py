"""A block drafter in training: DFlash's, or with `prefix_base` D²SD's variable-prefix one."""

from collections.abc import Mapping, Sequence

import torch

from foredraft.model.block import extend_context, fill_blocks
from foredraft.model.block_config import BlockConfig
from foredraft.model.block_source import tensor_shapes
from foredraft.model.block_weights import block_weights
from foredraft.ops.backend import Norm
from foredraft.ops.torch_ops import TorchMatrix
from foredraft.train.batches import Visit
from foredraft.train.corpus import Entry
from foredraft.train.dense import Attention, BlockOps, ContextOps
from foredraft.train.guide import guide_loss
from foredraft.train.teacher import Teacher

_GUIDE_WEIGHT, _GUIDED_SHARE = 3.0, 0.3
_FAR_SHARE, _FARTHEST = 0.3, 6000
_WHITENING_DAMPING = 0.1


class BlockStudent(torch.nn.Module):
    whitening: torch.Tensor
    """[taps, hidden, hidden]. `fc` is learnt as a matrix on whitened states, and stored with this folded in."""

    def __init__(
        self,
        config: BlockConfig,
        teacher: Teacher,
        entries: Sequence[Entry],
        start: Mapping[str, torch.Tensor] | None = None,
        prefix_base: float = 0.0,
    ) -> None:
        """A block shows j true tokens after its anchor with a chance that is proportional to `prefix_base` ** j."""
        super().__init__()
        self.config = config
        self.prefix_base = prefix_base
        self._teacher = teacher
        self._guided = start is None
        self.register_buffer("whitening", _whitening(teacher, config.taps, entries))
        tensors = dict(start or _fresh(config, teacher))
        if start:
            # Not `inv`: MKL's batched LU fails on large matrices once the number of threads has been set.
            inverse = torch.linalg.pinv(self.whitening, rtol=0, hermitian=True)
            tensors["fc.weight"] = _fold(tensors["fc.weight"].float(), inverse)
        self._names = list(tensor_shapes(config))
        self.weights = torch.nn.ParameterList(tensors[name].float().clone() for name in self._names)
        for name, weight in zip(self._names, self.weights, strict=True):
            # vLLM on a CPU uses the first layer's in every layer. The queries' norm can learn nearly the same.
            weight.requires_grad_("k_norm" not in name)

    def tensors(self, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
        """In the published layout."""
        tensors: dict[str, torch.Tensor] = dict(zip(self._names, self.weights, strict=True))
        return tensors | {"fc.weight": _fold(tensors["fc.weight"].to(dtype), self.whitening.to(dtype))}

    def forward(self, visits: Sequence[Visit], progress: float) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = sum(len(visit.anchors) for visit in visits)
        chances = self.prefix_base ** torch.arange(self.config.block_size - 1.0)
        loss, attention = self.loss(visits, torch.multinomial(chances, blocks, replacement=True), far=True)
        if self._guided and progress < _GUIDED_SHARE:
            weight = _GUIDE_WEIGHT * (1 - progress / _GUIDED_SHARE)
            return loss + weight * guide_loss(attention, visits, self.config.block_size), loss.detach()
        return loss, loss.detach()

    def loss(
        self, visits: Sequence[Visit], shown: torch.Tensor, *, far: bool = False
    ) -> tuple[torch.Tensor, Attention]:
        """Each block shows so many true tokens after its anchor. Only masks within the reply count."""
        size, teacher = self.config.block_size, self._teacher
        masks = torch.arange(size) - shown[:, None]  # 1 at the first mask

        # The replies end to end, with the target's last state before each of their tokens.
        replies = [visit.sample.tokens[visit.sample.reply_start :] for visit in visits]
        truths = torch.cat([visit.sample.states[visit.sample.reply_start - 1 :] for visit in visits])
        truths = teacher.states_at(truths, [self.config.target_layers - 1]).to(teacher.device)
        ends = torch.tensor([len(reply) for reply in replies]).cumsum(0)
        anchors = torch.cat([v.anchors + end - len(v.sample.tokens) for v, end in zip(visits, ends, strict=True)])
        places = anchors[:, None] + torch.arange(size)
        end = ends.repeat_interleave(torch.tensor([len(visit.anchors) for visit in visits]))[:, None]

        tokens = torch.where(masks > 0, self.config.mask_token, torch.cat(replies)[places.minimum(end - 1)])
        counted = (masks > 0) & (places < end)
        guesses, attention = self.states(visits, tokens, counted, far=far)
        seen = torch.cat([visit.sample.tokens for visit in visits])
        losses = teacher.losses(guesses, truths, places[counted].to(teacher.device), seen)
        weights = _worth(losses.detach(), counted.to(teacher.device))
        return (losses * weights).sum() / weights.sum().clamp_min(1e-9), attention

    def states(
        self, visits: Sequence[Visit], tokens: torch.Tensor, wanted: torch.Tensor, *, far: bool = False
    ) -> tuple[torch.Tensor, Attention]:
        """What the head is given at the `wanted` slots of the blocks in `tokens`. Both are [anchors, block size]."""
        config, teacher, pointwise = self.config, self._teacher, self._teacher.pointwise
        parts = _Parts(self.tensors(pointwise.dtype), config.decoder.norm_eps)
        weights = block_weights(parts, config, TorchMatrix(teacher.embedding))
        states = torch.cat([visit.sample.states[: int(visit.anchors[-1])] for visit in visits])
        vectors = teacher.states_at(states, config.taps).to(teacher.device, pointwise.dtype)
        context = ContextOps(config.decoder, [_positions(visit, far) for visit in visits], vectors, pointwise)
        extend_context(context, config, weights)
        outputs = wanted.flatten().nonzero()[:, 0].to(teacher.device)
        ops = BlockOps(config.decoder, context, [visit.anchors for visit in visits], tokens.to(teacher.device), outputs)
        return pointwise.normalise(fill_blocks(ops, config, weights), weights.norm), ops.weights


def _worth(losses: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """A mask counts for the drafts that depend on it, each by a softened chance of being reached (arXiv 2605.18810)."""
    chances = losses.new_ones(counted.shape).masked_scatter(counted, 0.5 + 0.5 * (-losses).exp())
    return (chances.cumprod(1) * counted).flip(1).cumsum(1).flip(1)[counted]


def _positions(visit: Visit, far: bool) -> torch.Tensor:
    """Of a context. If `far`, part of the prompt may be moved back, to where it would be in a longer one."""
    positions = torch.arange(int(visit.anchors[-1]))
    if far and torch.rand(()) < _FAR_SHARE:
        positions[: int(torch.randint(visit.sample.reply_start, ()))] -= int(_FARTHEST * torch.rand(()) ** 2)
    return positions


class _Parts:
    def __init__(self, tensors: Mapping[str, torch.Tensor], norm_eps: float) -> None:
        self._tensors = tensors
        self._norm_eps = norm_eps

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self._tensors[f"{name}.weight"], self._norm_eps)

    def matrix(
        self, names: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False, exact: bool = False
    ) -> TorchMatrix:
        parts = [self._tensors[f"{name}.weight"] for name in names]
        return TorchMatrix(torch.cat(parts) if parts[1:] else parts[0], gated)


def _fresh(config: BlockConfig, teacher: Teacher) -> dict[str, torch.Tensor]:
    """Random layers learn faster than copies of the target's. They must drown the mask's embedding from the start."""
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        gain = 1.0 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.7
        tensors[name] = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * gain / shape[1] ** 0.5
        if "q_norm" in name:
            tensors[name] *= 2  # so that a head can pick out one row
    return tensors | {"norm.weight": teacher.gentle_norm().cpu()}


def _whitening(teacher: Teacher, taps: Sequence[int], entries: Sequence[Entry]) -> torch.Tensor:
    """A few directions of a layer's states dwarf the others, and layers differ in scale a hundredfold."""
    hidden = teacher.source.config.hidden_size
    moments, count = torch.zeros(len(taps), hidden, hidden), 0
    for entry in entries:
        sample = entry.read()
        states = teacher.states_at(sample.states[sample.reply_start - 1 :], taps).float().unflatten(1, (len(taps), -1))
        moments += states.permute(1, 2, 0) @ states.transpose(0, 1)
        if (count := count + len(states)) > 16 * hidden:
            break
    values, vectors = torch.linalg.eigh(moments / count)
    middle = values.median(1, keepdim=True).values.maximum(1e-6 * values[:, -1:]).clamp_min(1e-20)
    scales = (values.clamp_min(0) / middle + _WHITENING_DAMPING).rsqrt() / middle.sqrt()
    return torch.as_tensor(vectors * scales[:, None] @ vectors.mT)


def _fold(fc: torch.Tensor, whitening: torch.Tensor) -> torch.Tensor:
    return (torch.stack(fc.chunk(len(whitening), 1)) @ whitening).transpose(0, 1).flatten(1)
