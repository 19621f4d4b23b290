"""The trainable form of a FlexDraft drafter. Only mask tokens run, against keys and values made from stored states.

The projectors start as copies of the target's, the mask embeddings near the mean hidden state, and the calibration by
changing nothing. Experts and recurrent layers stay frozen.
"""

from collections.abc import Mapping, Sequence

import torch

from foredraft.drafters.block.flexdraft.config import FlexConfig
from foredraft.drafters.block.flexdraft.model import FlexWeights, Masks, calibrate
from foredraft.drafters.block.flexdraft.tensors import (
    CORRECT,
    MASK,
    MASK_PER_LAYER,
    MIX,
    load_calibration,
    mask_shapes,
    original_names,
    tensor_shapes,
    tune_layers,
    tuned_spec,
)
from foredraft.models.blocks.attention import AttentionWeights, load_keys_values
from foredraft.models.layers import LayerRunner
from foredraft.models.views import with_views
from foredraft.ops.dtype import Tensor
from foredraft.ops.reference.ops import TorchMatrix, TorchOps, to_torch
from foredraft.train.data.corpus import Entry
from foredraft.train.data.packing import Batch
from foredraft.train.recipes.labels import Labels
from foredraft.train.recipes.loaders import FrozenLoader, TrainableLoader
from foredraft.train.recipes.packed_ops import BlockOps, ContextOps
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.recipes.whitening import fold, inverse, reply_states, whitening

_COMMON_TOKENS = 8192
_MASK_GAIN, _MASK_NOISE = 4.0, 0.2  # Both are multiples of the hidden states' standard deviation.
_CORRECTION_GAIN = 0.15


class FlexStudent(torch.nn.Module):
    """FlexDraft's projectors, mask embeddings and calibration MLP.

    Each tensor is learnt in rescaled units, so that one learning rate suits them all. `tensors()` folds the scales back
    in.
    """

    scales: torch.Tensor
    """[tensors]: the factor from each parameter to its checkpoint tensor."""
    whitenings: torch.Tensor
    """[3, hidden, hidden]: the whitenings of the embeddings, the final hidden states and the LM head's rows."""

    def __init__(
        self,
        config: FlexConfig,
        teacher: Teacher,
        entries: Sequence[Entry],
        start: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        frozen = FrozenLoader(teacher.source, teacher.device, teacher.pointwise.dtype)
        self.config, self._teacher, self._target = config, teacher, frozen.spec
        self._tuned = tuned_spec(config, self._target)
        tuned, sources = range(config.first_layer, config.target_layers), config.cache_layers(self._target)
        layers = {index: frozen.layer(index) for index in {*tuned, *sources}}
        self._frozen = [layers[index] for index in tuned]
        self._sources = [layers[index] for index in sources]
        self._keys_values = {
            index: load_keys_values(frozen, source)
            for index, source in enumerate(sources)
            if isinstance(layers[source].mixer, AttentionWeights)
        }

        entering, final = reply_states(teacher, [tuned[0] - 1, tuned[-1]], entries).float().cpu()
        common = teacher.by_frequency[:_COMMON_TOKENS]
        final = torch.nn.functional.rms_norm(final, final.shape[1:], teacher.norm.weight.cpu(), teacher.norm.eps)
        spaces = teacher.embedding[common], final, teacher.head[common]
        self.register_buffer("whitenings", torch.stack(list(map(whitening, spaces))))

        tensors = {name: to_torch(tensor).float() for name, tensor in start.items()} if start else self._fresh(entering)
        self._names = list(tensors)
        self.register_buffer("scales", torch.tensor([_scale(name, tensors[name], entering) for name in self._names]))
        if config.rank:
            tensors |= self._calibration(tensors, inverse(self.whitenings))
        self.weights = torch.nn.ParameterList(
            tensors[name] / scale for name, scale in zip(self._names, self.scales, strict=True)
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the weights under the names and in the layout of the checkpoint."""
        tensors = {name: w * scale for name, w, scale in zip(self._names, self.weights, self.scales, strict=True)}
        return tensors | self._calibration(tensors, self.whitenings) if self.config.rank else tensors

    def forward(self, batch: Batch, progress: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the loss, once to minimise and once to report.

        Each step draws a random branch length, because the engine also shortens branches when rows are expensive.
        """
        longest = self.config.block_size
        labels = Labels(batch, int(torch.randint(max(2, (longest + 1) // 2), longest + 1, ())), self._teacher)
        previous = labels.tokens[:, :-1]
        states = self.states(batch, previous if self.config.from_previous else previous[:, :1].expand_as(previous))
        loss = labels.loss(states, labels.within[:, 1:])
        return loss, loss.detach()

    def states(self, batch: Batch, calibration_tokens: torch.Tensor) -> torch.Tensor:
        """Returns the LM head's input [branches * (size - 1), hidden] at the slots after each branch's anchor.

        `calibration_tokens` [branches, size - 1] condition the calibration MLP at those slots.
        """
        config, teacher, tensors = self.config, self._teacher, self.tensors()
        loader, device = TrainableLoader(self._tuned, tensors), teacher.device
        names = mask_shapes(config, self._target)
        tables = {name: TorchMatrix(tensors[name].expand(config.block_size, -1)) for name in names}
        weights = FlexWeights(
            masks=tables[MASK],
            per_layer=tables.get(MASK_PER_LAYER),
            layers=tune_layers(loader, self._frozen),
            calibration=load_calibration(loader, config),
            norm=teacher.norm,
            embedding=TorchMatrix(teacher.embedding),
        )
        slots = torch.arange(1 + calibration_tokens.shape[1], device=device).expand(len(calibration_tokens), -1)
        ops = BlockOps(self._tuned, self._context(batch), slots, varying=0)
        states = Masks(ops, weights, range(config.layers)).run_alone()
        guides = calibration_tokens.flatten()
        return calibrate(TorchOps((), guides, guides, guides, None, teacher.pointwise), weights, states, None)

    @torch.no_grad()
    def _context(self, batch: Batch) -> ContextOps:
        """Computes the lanes' keys and values, or their recurrent inputs, from the target's hidden states."""
        input_embeds = self._teacher.states_at(batch.states, self.config.input_layers(self._target))
        ops = ContextOps(self._tuned, batch, input_embeds, self._teacher.pointwise)
        runner = LayerRunner(ops)
        for index, x in enumerate(input_embeds.flatten(0, 1).chunk(self.config.layers, 1)):
            layer = self._sources[index]
            if isinstance(layer.mixer, AttentionWeights):
                runner.write_kv(layer, index, x.float(), self._keys_values[index], layer.attention_norm)
            else:
                layer.mixer.mix(ops, index, x.float(), layer.attention_norm)
        return ops

    def _fresh(self, entering: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the initial weights.

        The projectors copy the target's, the masks lie near the mean hidden state, and the calibration changes nothing.
        """
        tensors = {name: torch.zeros(shape) for name, shape in tensor_shapes(self.config, self._target).items()}
        checkpoint = with_views(self._teacher.source.weights(), self._target)
        for name, original in original_names(self.config, self._target).items():
            tensors[name] = to_torch(checkpoint.read(original, list(tensors[name].shape))).float()
        if MASK_PER_LAYER in tensors:  # A token's inputs are normalised, and so of about this size.
            tensors[MASK_PER_LAYER].normal_()
        tensors[MASK] += entering.mean(0) + _MASK_NOISE * entering.std(0).mean() * torch.randn(tensors[MASK].shape)
        if self.config.rank:
            mix = torch.randn(tensors[f"{MIX}.weight"].shape)
            tensors[f"{MIX}.weight"] = fold(mix / mix.shape[1] ** 0.5, self.whitenings[:2])
        return tensors

    @staticmethod
    def _calibration(tensors: Mapping[str, torch.Tensor], transforms: torch.Tensor) -> dict[str, torch.Tensor]:
        """Folds `transforms`, the whitenings or their inverses, into the calibration MLP's tensors."""
        return {
            f"{MIX}.weight": fold(tensors[f"{MIX}.weight"], transforms[:2]),
            **{name: transforms[2] @ tensors[name] for name in (f"{CORRECT}.weight", f"{CORRECT}.bias")},
        }


def _scale(name: str, tensor: torch.Tensor, entering: torch.Tensor) -> float:
    """Returns the unit in which a tensor is learnt."""
    if name == MASK:
        return _MASK_GAIN * float(entering.std(0).mean())
    if name == MASK_PER_LAYER:
        return _MASK_GAIN
    if name.endswith("_proj.weight"):
        return max(1e-6, float(tensor.std()) * tensor.shape[1] ** 0.5)
    return _CORRECTION_GAIN if name.startswith(CORRECT) else 1.0
