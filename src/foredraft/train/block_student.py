"""A block drafter in training: DFlash's, or with `prefix_base` D²SD's variable-prefix one."""

from collections.abc import Mapping, Sequence

import torch

from foredraft.drafters.dflash.config import BlockConfig
from foredraft.drafters.dflash.model import extend_context, fill_blocks
from foredraft.drafters.dflash.source import tensor_shapes
from foredraft.drafters.dflash.weights import block_weights
from foredraft.ops.reference.ops import TorchMatrix
from foredraft.train.batches import Visit
from foredraft.train.corpus import Entry
from foredraft.train.dense import Attention, BlockOps, ContextOps, context_positions
from foredraft.train.guide import guide_loss
from foredraft.train.labels import Labels
from foredraft.train.parts import TensorParts
from foredraft.train.teacher import Teacher
from foredraft.train.whitening import fold, inverse, reply_states, whitening

_GUIDE_WEIGHT, _GUIDED_SHARE = 3.0, 0.3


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
        self.register_buffer(
            "whitening", torch.stack(list(map(whitening, reply_states(teacher, config.aux_hidden_layers, entries))))
        )
        tensors = dict(start or _fresh(config, teacher))
        if start:
            tensors["fc.weight"] = fold(tensors["fc.weight"].float(), inverse(self.whitening))
        self._names = list(tensor_shapes(config))
        self.weights = torch.nn.ParameterList(tensors[name].float().clone() for name in self._names)
        for name, weight in zip(self._names, self.weights, strict=True):
            # vLLM on a CPU uses the first layer's in every layer. The queries' norm can learn nearly the same.
            weight.requires_grad_("k_norm" not in name)

    def tensors(self, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
        """In the published layout."""
        tensors: dict[str, torch.Tensor] = dict(zip(self._names, self.weights, strict=True))
        return tensors | {"fc.weight": fold(tensors["fc.weight"].to(dtype), self.whitening.to(dtype))}

    def forward(self, visits: Sequence[Visit], progress: float) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = sum(len(visit.anchors) for visit in visits)
        chances = self.prefix_base ** torch.arange(self.config.block_size - 1.0)
        shown, guided = torch.multinomial(chances, blocks, replacement=True), self._guided and progress < _GUIDED_SHARE
        loss, attention = self.loss(visits, shown, far=True, guided=guided)
        if guided:
            weight = _GUIDE_WEIGHT * (1 - progress / _GUIDED_SHARE)
            return loss + weight * guide_loss(attention, visits, self.config.block_size), loss.detach()
        return loss, loss.detach()

    def loss(
        self, visits: Sequence[Visit], shown: torch.Tensor, *, far: bool = False, guided: bool = False
    ) -> tuple[torch.Tensor, Attention]:
        """Each block shows so many true tokens after its anchor. Only masks within the reply count."""
        size = self.config.block_size
        masks = torch.arange(size) - shown[:, None]  # 1 at the first mask

        labels = Labels(visits, size, self._teacher)
        counted = (masks > 0) & labels.within
        tokens = torch.where(masks > 0, self.config.mask_token, labels.tokens)
        guesses, attention = self.states(visits, tokens, counted, far=far, guided=guided)
        return labels.loss(guesses, counted), attention

    def states(
        self,
        visits: Sequence[Visit],
        tokens: torch.Tensor,
        wanted: torch.Tensor,
        *,
        far: bool = False,
        guided: bool = False,
    ) -> tuple[torch.Tensor, Attention]:
        """What the head is given at the `wanted` slots of the blocks in `tokens`. Both are [anchors, block size]."""
        config, teacher, pointwise = self.config, self._teacher, self._teacher.pointwise
        parts = TensorParts(self.tensors(pointwise.dtype), config.decoder.norm_eps)
        weights = block_weights(parts, config, TorchMatrix(teacher.embedding))
        states = torch.cat([visit.sample.states[: int(visit.anchors[-1])] for visit in visits])
        input_embeds = teacher.states_at(states, config.aux_hidden_layers).to(teacher.device, pointwise.dtype)
        context = ContextOps(config.decoder, context_positions(visits, far), input_embeds, pointwise)
        extend_context(context, config, weights)
        outputs = wanted.flatten().nonzero()[:, 0].to(teacher.device)
        anchors = [visit.anchors for visit in visits]
        ops = BlockOps(config.decoder, context, anchors, tokens.to(teacher.device), outputs, keeps_weights=guided)
        return pointwise.rms_norm(fill_blocks(ops, config, weights), weights.norm), ops.weights


def _fresh(config: BlockConfig, teacher: Teacher) -> dict[str, torch.Tensor]:
    """Random layers learn faster than copies of the target's. They must drown the mask's embedding from the start."""
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        gain = 1.0 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.7
        tensors[name] = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * gain / shape[1] ** 0.5
        if "q_norm" in name:
            tensors[name] *= 2  # so that a head can pick out one row
    return tensors | {"norm.weight": teacher.gentle_norm().cpu()}
