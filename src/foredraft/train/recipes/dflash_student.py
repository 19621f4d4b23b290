"""The trainable form of a block drafter: DFlash's, or with `prefix_base` D²SD's variable-prefix drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.drafters.block.dflash.model import extend_context, forward_blocks
from foredraft.drafters.block.dflash.tensors import block_weights, tensor_shapes
from foredraft.ops.dtype import Tensor
from foredraft.ops.reference.ops import TorchMatrix, to_torch
from foredraft.train.data.corpus import Entry
from foredraft.train.data.packing import Batch
from foredraft.train.recipes.attention import Heads
from foredraft.train.recipes.attention_prior import attention_prior_loss
from foredraft.train.recipes.calibration_student import CalibrationStudent
from foredraft.train.recipes.labels import Labels
from foredraft.train.recipes.loaders import TrainableLoader
from foredraft.train.recipes.packed_ops import BlockOps, ContextOps
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.recipes.whitening import fold, inverse, reply_states, whitening

# The attention prior's weight falls linearly from 3 to 0 over the first 30% of a new drafter's training.
_PRIOR_WEIGHT, _PRIOR_SHARE = 3.0, 0.3
# This share of the blocks is trained without the calibration, so that the drafter also suits engines that lack it.
_UNCALIBRATED_SHARE = 0.08


class BlockStudent(torch.nn.Module):
    whitening: torch.Tensor
    """[target layers, hidden, hidden]. `fc` is learnt on whitened hidden states, and exported with this folded in."""

    def __init__(
        self,
        config: BlockConfig,
        teacher: Teacher,
        entries: Sequence[Entry],
        start: Mapping[str, Tensor] | None = None,
        prefix_base: float = 0.0,
    ) -> None:
        """Starts from the checkpoint tensors in `start`, or else from random weights.

        In training, a block shows j true tokens after its anchor with probability proportional to `prefix_base` ** j.
        """
        super().__init__()
        self.config = config
        self.prefix_base = prefix_base
        self._teacher = teacher
        self._uses_prior = start is None
        self.register_buffer(
            "whitening", torch.stack(list(map(whitening, reply_states(teacher, config.aux_hidden_layers, entries))))
        )
        tensors = {name: to_torch(tensor) for name, tensor in start.items()} if start else _fresh(config, teacher)
        if start:
            tensors["fc.weight"] = fold(tensors["fc.weight"].float(), inverse(self.whitening))
        self._names = list(tensor_shapes(replace(config, calibration_size=0)))
        self.weights = torch.nn.ParameterList(tensors[name].float().clone() for name in self._names)
        for name, weight in zip(self._names, self.weights, strict=True):
            # k_norm stays frozen, since vLLM on a CPU uses the first layer's in every layer. q_norm can learn nearly
            # the same scaling.
            weight.requires_grad_("k_norm" not in name)
        self.calibration = CalibrationStudent(config, teacher, tensors) if config.calibration_size else None

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns all the weights as the checkpoint stores them."""
        return self._published(torch.float32) | (self.calibration.tensors() if self.calibration else {})

    def _published(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Returns the weights under the names and in the layout of a published DFlash checkpoint."""
        tensors = {name: w.to(dtype) if w.ndim == 2 else w for name, w in zip(self._names, self.weights, strict=True)}
        return tensors | {"fc.weight": fold(tensors["fc.weight"], self.whitening.to(dtype))}

    def forward(self, batch: Batch, progress: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the loss to minimise, and the token loss alone for reporting."""
        device = self._teacher.device
        shares = (self.prefix_base ** torch.arange(self.config.block_size - 1.0, device=device)).cumsum(0)
        shown = (torch.rand(batch.anchors.numel(), 1, device=device) * shares[-1] > shares).sum(1)
        loss, heads = self.loss(batch, shown)
        if self._uses_prior and progress < _PRIOR_SHARE:
            weight = _PRIOR_WEIGHT * (1 - progress / _PRIOR_SHARE)
            return loss + weight * attention_prior_loss(heads, batch), loss.detach()
        return loss, loss.detach()

    def loss(self, batch: Batch, shown: torch.Tensor) -> tuple[torch.Tensor, list[Heads]]:
        """Returns the loss over the mask tokens that lie within their reply, and what each layer attended with.

        `shown` [blocks] is the number of true tokens that each block shows after its anchor.
        """
        size, device = self.config.block_size, self._teacher.device
        labels, is_mask = Labels(batch, size, self._teacher), torch.arange(size, device=device) > shown[:, None]
        states, heads = self.states(batch, torch.where(is_mask, self.config.mask_token, labels.tokens))
        if self.calibration:
            calibrated = torch.rand(len(shown), 1, 1, device=device) >= _UNCALIBRATED_SHARE
            states = states + self.calibration(states, labels.tokens, is_mask) * calibrated
        return labels.loss(states.flatten(0, 1), (is_mask & labels.within)[:, 1:]), heads

    def states(self, batch: Batch, tokens: torch.Tensor) -> tuple[torch.Tensor, list[Heads]]:
        """Runs the blocks in `tokens` [blocks, size], and returns the LM head's input [blocks, size - 1, hidden]."""
        config, teacher, pointwise = self.config, self._teacher, self._teacher.pointwise
        loader = TrainableLoader(config.decoder, self._published(pointwise.dtype))
        weights = block_weights(loader, config, TorchMatrix(teacher.embedding))
        input_embeds = teacher.states_at(batch.states, config.aux_hidden_layers)
        context = ContextOps(config.decoder, batch, input_embeds, pointwise)
        extend_context(context, config, weights)
        ops = BlockOps(config.decoder, context, tokens, varying=tokens.shape[1] if self.prefix_base else 1)
        states = pointwise.rms_norm(forward_blocks(ops, config, weights), weights.norm)
        return torch.unflatten(states, 0, (len(tokens), -1)), ops.heads


def _fresh(config: BlockConfig, teacher: Teacher) -> dict[str, torch.Tensor]:
    """Returns random initial weights, which learn faster than copies of the target's layers.

    They are large enough that the layers' outputs outweigh the mask token's embedding from the first step.
    """
    tensors = {}
    for name, shape in tensor_shapes(replace(config, calibration_size=0)).items():
        gain = 1.0 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.7
        tensors[name] = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * gain / shape[1] ** 0.5
        if "q_norm" in name:
            tensors[name] *= 2  # Sharper attention lets a head single out one position.
    return tensors | {"norm.weight": teacher.gentle_norm().cpu()}
