"""The blocks that take the place of attention in hybrid models: a short convolution, and gated DeltaNet.

`mix` goes from a layer's hidden states [rows, hidden] to the input of the block's `out` projection.
"""

from dataclasses import dataclass

import numpy as np

from foredraft.models.loaders import WeightLoader, project
from foredraft.models.spec import GatedDelta, ShortConv
from foredraft.ops.arrays import Floats
from foredraft.ops.protocol import DeltaRule, Matrix, Norm, Ops, Value


@dataclass(frozen=True, kw_only=True)
class ShortConvWeights:
    projection: Matrix
    kernel: Floats
    out: Matrix

    @property
    def nbytes(self) -> int:
        return self.projection.nbytes + self.out.nbytes

    def mix(self, ops: Ops[Value], index: int, x: Value, norm: Norm) -> Value:
        return ops.short_conv(ops.linear(x, self.projection, norm=norm), index, self.kernel)


def load_short_conv(loader: WeightLoader, index: int, spec: ShortConv, fed_by: Norm | None) -> ShortConvWeights:
    names, width = loader.spec.names, spec.width
    conv_in, conv, conv_out = (names.in_layer(index, part) for part in (names.conv_in, names.conv, names.conv_out))
    bias = loader.array(f"{conv}.bias", [width]) if spec.bias else np.zeros(width, np.float32)
    return ShortConvWeights(
        projection=loader.matrix({conv_in: 3 * width}, width, bias=spec.bias, fed_by=fed_by),
        kernel=np.vstack([loader.array(f"{conv}.weight", [width, spec.taps]).T, bias]),
        out=loader.matrix({conv_out: width}, width, bias=spec.bias),
    )


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    mixed: list[Matrix]
    """The projections of the queries, keys, values and z."""
    controls: list[Matrix]
    """Those of b and a. They are small, and their errors would pile up in the state, so they are not quantised."""
    rule: DeltaRule
    out: Matrix

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in (*self.mixed, *self.controls, self.out))

    def mix(self, ops: Ops[Value], index: int, x: Value, norm: Norm) -> Value:
        return ops.gated_delta(
            project(ops, x, self.mixed, norm), project(ops, x, self.controls, norm), index, self.rule
        )


def load_delta(loader: WeightLoader, index: int, spec: GatedDelta, fed_by: Norm | None) -> DeltaWeights:
    names, hidden, heads = loader.spec.names, loader.spec.hidden_size, spec.value_heads

    def name(part: str) -> str:
        return names.in_layer(index, part)

    values, rates = heads * spec.value_dim, loader.array(name(names.delta_rates), [heads])
    mixed = {name(names.delta_qkv): spec.channels, name(names.delta_z): values}
    return DeltaWeights(
        mixed=loader.segments(mixed, hidden, bias=False, fed_by=fed_by),
        controls=loader.segments({name(names.delta_b): heads, name(names.delta_a): heads}, hidden, exact=True),
        rule=DeltaRule(
            key_heads=spec.key_heads,
            tiled=spec.from_llama_cpp,
            kernel=loader.array(f"{name(names.delta_conv)}.weight", [spec.channels, spec.taps]).T,
            rates=-rates if spec.from_llama_cpp else np.exp(rates),
            dt_bias=loader.array(name(names.delta_dt_bias), [heads]),
            # Unlike the family's other norms, this one has no offset.
            norm=Norm(loader.array(f"{name(names.delta_norm)}.weight", [spec.value_dim]), loader.spec.norm_eps),
        ),
        out=loader.matrix({name(names.delta_out): hidden}, values),
    )
