"""The blocks that work on each token alone: an MLP, and mixtures of experts.

`run` gives residual + block(norm(x)), from hidden states [rows, hidden] to the same. `active_bytes` is the size of the
weights that one token reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.models.loaders import WeightLoader
from foredraft.models.spec import MLP, MLPBesideMoE, MoE
from foredraft.ops.arrays import Floats
from foredraft.ops.protocol import Activation, Matrix, Norm, Ops, Routing, Value


@dataclass(frozen=True, kw_only=True)
class MlpWeights:
    gate_up: Matrix
    down: Matrix
    activation: Activation
    up: Matrix | None = None
    """The up projection, if a file quantises it unlike the gate. `gate_up` then holds the gate alone."""

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes + (self.up.nbytes if self.up else 0)

    @property
    def active_bytes(self) -> int:
        return self.nbytes

    def run(self, ops: Ops[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        inner = ops.linear(x, self.gate_up, norm=norm, activation=self.activation)
        if self.up:
            inner = ops.gate(ops.linear(x, self.up, norm=norm), inner, self.activation)
        return ops.linear(inner, self.down, residual=residual)


@dataclass(frozen=True, kw_only=True)
class MoeWeights:
    spec: MoE
    router: Matrix
    experts: MlpWeights
    """The matrices of all the experts together."""
    scales: Floats | None
    shared: tuple[Matrix, MlpWeights] | None
    """The router of the shared expert, and that expert."""

    @property
    def nbytes(self) -> int:
        shared = self.shared[0].nbytes + self.shared[1].nbytes if self.shared else 0
        return self.router.nbytes + self.experts.nbytes + shared

    @property
    def active_bytes(self) -> int:
        return self.nbytes - self.experts.nbytes * (self.spec.experts - self.spec.top_k) // self.spec.experts

    def run(self, ops: Ops[Value], x: Value, norm: Norm, residual: Value | None = None) -> Value:
        y = self.run_routed(ops, x, norm, norm)
        if self.shared:
            router, expert = self.shared
            y = ops.add(y, ops.gate(expert.run(ops, x, norm), ops.linear(x, router, norm=norm), "sigmoid"))
        return y if residual is None else ops.add(residual, y)

    def run_routed(self, ops: Ops[Value], x: Value, norm: Norm, router_norm: Norm) -> Value:
        spec, experts, logits = self.spec, self.experts, ops.linear(x, self.router, norm=router_norm)
        routing = Routing(top_k=spec.top_k, renormalize=spec.renormalize, scales=self.scales)
        return ops.experts(
            x, logits, experts.gate_up, experts.down, norm=norm, activation=experts.activation, routing=routing
        )


@dataclass(frozen=True, kw_only=True)
class MlpBesideMoeWeights:
    mlp: MlpWeights
    post_mlp_norm: Norm
    router_norm: Norm
    experts_norm: Norm
    moe: MoeWeights
    post_experts_norm: Norm

    @property
    def nbytes(self) -> int:
        return self.mlp.nbytes + self.moe.nbytes

    @property
    def active_bytes(self) -> int:
        return self.mlp.nbytes + self.moe.active_bytes

    def run(self, ops: Ops[Value], x: Value, norm: Norm, residual: Value | None = None) -> Value:
        dense = ops.rms_norm(self.mlp.run(ops, x, norm), self.post_mlp_norm)
        routed = self.moe.run_routed(ops, x, self.experts_norm, self.router_norm)
        y = ops.add(dense, ops.rms_norm(routed, self.post_experts_norm))
        return y if residual is None else ops.add(residual, y)


FeedForward = MlpWeights | MoeWeights | MlpBesideMoeWeights


def load_feed_forward(loader: WeightLoader, index: int, fed_by: Norm | None) -> FeedForward:
    names, hidden, spec = loader.spec.names, loader.spec.hidden_size, loader.spec.layers[index].ffn
    if isinstance(spec, MoE):
        return _load_moe(loader, index, spec, fed_by)
    dense = spec.mlp if isinstance(spec, MLPBesideMoE) else spec
    mlp = _load_mlp(loader, index, dense, (names.gate, names.up, names.down), fed_by)
    if not isinstance(spec, MLPBesideMoE):
        return mlp
    router_scale = loader.array(names.in_layer(index, names.router_norm), [hidden])
    scales = loader.array(names.in_layer(index, names.expert_scales), [spec.moe.experts])
    return MlpBesideMoeWeights(
        mlp=mlp,
        post_mlp_norm=loader.norm(names.in_layer(index, names.post_dense_norm), hidden),
        router_norm=Norm(router_scale * hidden**-0.5, loader.spec.norm_eps),
        experts_norm=(experts_norm := loader.norm(names.in_layer(index, names.experts_norm), hidden)),
        moe=_load_moe(loader, index, spec.moe, experts_norm, scales),
        post_experts_norm=loader.norm(names.in_layer(index, names.post_experts_norm), hidden),
    )


def _load_mlp(
    loader: WeightLoader, index: int, spec: MLP, parts: Sequence[str], fed_by: Norm | None, experts: int = 0
) -> MlpWeights:
    """`parts` names the gate, up and down projections, which hold all the routed `experts` if there are any."""
    gate, up, down = (loader.spec.names.in_layer(index, part) for part in parts)
    hidden, inner, copies = loader.spec.hidden_size, spec.intermediate_size, experts or 1
    gate_up = {gate: copies * inner, up: copies * inner}
    up_apart = None
    if not experts and loader.mixes_quantized_types(gate_up, hidden):
        first, up_apart = (loader.matrix({name: inner}, hidden, bias=spec.bias, fed_by=fed_by) for name in gate_up)
    else:
        first = loader.matrix(gate_up, hidden, bias=spec.bias, gated=True, fed_by=fed_by)
    last = loader.matrix({down: copies * hidden}, inner, bias=spec.bias)
    return MlpWeights(gate_up=first, up=up_apart, down=last, activation=spec.activation)


def _load_moe(
    loader: WeightLoader, index: int, spec: MoE, fed_by: Norm | None, scales: Floats | None = None
) -> MoeWeights:
    names = loader.spec.names

    def router(part: str, outputs: int) -> Matrix:
        """A router is small, and rounding it would change which experts are chosen."""
        name = names.in_layer(index, part)
        return loader.matrix({name: outputs}, loader.spec.hidden_size, bias=spec.expert.bias, exact=True)

    routed = names.expert_gate, names.expert_up, names.expert_down
    shared = names.shared_gate, names.shared_up, names.shared_down
    return MoeWeights(
        spec=spec,
        router=router(names.router, spec.experts),
        experts=_load_mlp(loader, index, spec.expert, routed, fed_by, spec.experts),
        scales=scales,
        shared=(router(names.shared_router, 1), _load_mlp(loader, index, spec.shared, shared, fed_by))
        if spec.shared
        else None,
    )
