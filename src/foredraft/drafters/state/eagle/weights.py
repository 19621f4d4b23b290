"""The weights of an EAGLE-3 drafter, and the one place that says which tensors they are made from."""

from dataclasses import dataclass

from foredraft.drafters.state.eagle.config import EagleConfig, EagleNames
from foredraft.models.blocks.attention import load_keys_values
from foredraft.models.loaders import WeightLoader
from foredraft.models.weights import Layer, load_final_norm, load_layer
from foredraft.ops.protocol import Matrix, Norm


@dataclass(frozen=True, kw_only=True)
class EagleWeights:
    """Everything but the embedding and the head, which may be the target's."""

    joined_norm: Norm | None
    state_norms: list[Norm]
    """One for each of the target's hidden states, or none."""
    fuse: Matrix
    hidden_norm: Norm
    keys_values: list[Matrix]
    """The layer's key and value projections, without its queries."""
    layer: Layer
    norm: Norm

    @property
    def nbytes(self) -> int:
        return self.layer.nbytes + sum(matrix.nbytes for matrix in (self.fuse, *self.keys_values))


def load_eagle_weights(loader: WeightLoader, config: EagleConfig) -> EagleWeights:
    names, hidden, width = loader.spec.names, loader.spec.hidden_size, config.target_hidden_size
    assert isinstance(names, EagleNames)
    states = config.num_states
    return EagleWeights(
        joined_norm=loader.norm(names.joined_norm, states * width) if config.norm_before_fc else None,
        state_norms=[loader.norm(f"fc_norm.{index}", width) for index in range(states) if config.fc_norm],
        # A few of the target's hidden states are thousands of times the others, which 8-bit inputs would round away.
        fuse=loader.matrix({"fc": hidden}, states * width, exact=True),
        hidden_norm=loader.norm(names.in_layer(0, names.hidden_norm), hidden),
        keys_values=load_keys_values(loader, 0),
        layer=load_layer(loader, 0),
        norm=load_final_norm(loader),
    )
