"""Chooses the shape of a drafter, its batch and the target's precision from the hardware and the time.

This is arithmetic on sizes, and touches no device. A choice that the user has made always stands.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from foredraft.models.spec import ModelSpec
from foredraft.models.weights import active_parameter_count, parameter_count
from foredraft.params import Quantization
from foredraft.train.settings import LearningSettings

PREFILL_BYTES = 1 << 30
"""The memory for the KV cache and the activations with which the target's hidden states are recomputed."""

# Layers and block sizes for a GPU, from the papers' down. Below them come the recipes' own defaults, which suit a CPU.
_BLOCK_SHAPES, _FLEX_SHAPES = ((5, 16), (3, 16), (2, 8)), ((10, 16), (6, 16), (4, 8))
_BLOCKS_FOR_SHAPE = 4_000_000  # A shape is chosen only if the run can train it on so many blocks.
_CPU_BATCH = 384
_LEAST_GPU_BATCH, _MOST_GPU_BATCH = 256, 4096
_BATCH_VALUES = 4096 * 576  # Blocks times the hidden size that fill a GPU.
_FEWEST_STEPS = 1000
_CONTEXT_TOKENS = 5  # A batch needs the hidden states of about so many tokens for each block.
_WEIGHT_BYTES = 16  # A trained weight also has a gradient, the optimiser's state and a copy in bf16.
_ACTIVATION_BYTES = 4  # A row keeps about so many bytes for each weight that it meets, divided by the hidden size.
_WORKING_BYTES = 1 << 30  # for the loss, for attention, and for what the allocator cannot reuse


class DrafterSize(Protocol):
    parameters: int
    """The number of weights that are trained in one drafter."""
    block_size: int
    layers: list[int]
    """The target's layers whose hidden states training needs. They include the last layer, for the loss."""
    frozen_layers: int
    """The number of the target's layers through which the drafter's own rows pass."""


class Choice(NamedTuple):
    learning: LearningSettings
    on_gpu: bool
    """Whether the engine runs the target on the GPU."""
    quantize: Quantization | None
    """The target's precision, if it does."""
    blocks: float
    """About how many blocks there is time to train on."""


@dataclass(frozen=True, kw_only=True)
class Sizer:
    target: ModelSpec
    size_of: Callable[[LearningSettings], DrafterSize]
    seconds: float
    """The time for training."""
    most_blocks: float
    """The most blocks that the prompts and the epochs can give."""
    processes: int
    flops: float
    """The floating-point operations a second that each process reaches."""
    gpu_bytes: float | None
    """The free memory of each process's GPU, or None on a CPU."""
    target_bytes: Mapping[Quantization | None, int]
    """The target's size in each precision that the engine may use on the GPU, the finest first."""

    def choose(self, learning: LearningSettings, *, keeps_shape: bool) -> Choice:
        """Takes the largest shape that can be trained, then the finest precision, and then the largest batch.

        If nothing is sure to fit, the smallest is tried. The target leaves the GPU only if even the weights do not.
        """
        if self.gpu_bytes is None:
            learning = replace(learning, batch=learning.batch or _CPU_BATCH)
            return Choice(learning, False, None, self._blocks(learning))
        *larger, smallest = [learning] if keeps_shape else self._shapes(learning)
        trainable = [each for each in larger if min(self._blocks(each), self.most_blocks) >= _BLOCKS_FOR_SHAPE]
        for shape in (*trainable, smallest):
            (weights, per_block), blocks = self._memory(shape), self._blocks(shape)
            for quantize, target_bytes in (self.target_bytes or {None: 0}).items():
                spare = self.gpu_bytes - weights - target_bytes
                for batch in self._batches(shape, blocks):
                    choice = Choice(replace(shape, batch=batch), bool(self.target_bytes), quantize, blocks)
                    if batch * per_block + PREFILL_BYTES + _WORKING_BYTES <= spare:
                        return choice
        if spare < 0 and self.target_bytes:
            return replace(self, target_bytes={}).choose(learning, keeps_shape=keeps_shape)
        return choice

    def _shapes(self, learning: LearningSettings) -> Iterator[LearningSettings]:
        is_flex = learning.method == "flexdraft"
        for layers, block_size in _FLEX_SHAPES if is_flex else _BLOCK_SHAPES:
            yield replace(
                learning,
                layers=learning.layers or (min(layers, len(self.target.layers) - 1) if is_flex else layers),
                block_size=learning.block_size or block_size,
                papers_layout=None if is_flex else True,
            )
        yield learning

    def _batches(self, learning: LearningSettings, blocks: float) -> list[int]:
        """Returns powers of two, from the one that fills the GPU and still leaves enough steps, down."""
        if learning.batch:
            return [learning.batch]
        for_steps = min(blocks, self.most_blocks) / (_FEWEST_STEPS * self.processes)
        most = max(_LEAST_GPU_BATCH, min(_MOST_GPU_BATCH, _BATCH_VALUES / self.target.hidden_size, for_steps))
        return [1 << power for power in range(int(math.log2(most)), int(math.log2(_LEAST_GPU_BATCH)) - 1, -1)]

    def _blocks(self, learning: LearningSettings) -> float:
        """A row costs 6 operations for a trained weight and 4 for a frozen one, and a token of the target costs 2.

        The context and the loss add about 14 for each trained weight.
        """
        size, active = self.size_of(learning), active_parameter_count(self.target)
        flops = (6 * size.block_size + 14) * size.parameters + 4 * size.block_size * self._frozen(size, active)
        flops += 2 * _CONTEXT_TOKENS * active * bool(self.target_bytes)
        return self.seconds * self.processes * self.flops / flops

    def _memory(self, learning: LearningSettings) -> tuple[float, float]:
        """Returns the bytes of the drafter with the target's frozen parts in bf16, and those of each block."""
        size, hidden = self.size_of(learning), self.target.hidden_size
        frozen = self._frozen(size, parameter_count(self.target))
        met = size.parameters + self._frozen(size, active_parameter_count(self.target))
        states = 3 * 2 * _CONTEXT_TOKENS * len(size.layers) * hidden  # They are copied twice on their way.
        weights = _WEIGHT_BYTES * size.parameters + 2 * (frozen + 2 * self.target.vocab_size * hidden)
        return weights, size.block_size * _ACTIVATION_BYTES * met / hidden + states

    def _frozen(self, size: DrafterSize, parameters: int) -> float:
        """Returns how many of the target's `parameters` lie in the layers through which FlexDraft's masks pass."""
        target = self.target
        in_layers = parameters - (2 - target.tied_head) * target.vocab_size * target.hidden_size
        return in_layers * size.frozen_layers / len(target.layers)
