"""The names of a model's tensors."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Where a checkpoint keeps each part. The defaults are transformers' for the first family that had the part.

    A name lacks its ".weight" or ".bias" unless a comment calls it whole. A model reads only the parts that its spec
    calls for. `views.py` finds those that a checkpoint has fused or stacked.
    """

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    per_layer_embedding: str = "model.embed_tokens_per_layer"
    per_layer_projection: str = "model.per_layer_model_projection"
    per_layer_norm: str = "model.per_layer_projection_norm"

    # The multi-token prediction (MTP) head.
    mtp_layers: str = "mtp.layers"
    mtp_first_layer: int = 0
    mtp_embedding_norm: str = "mtp.pre_fc_norm_embedding"
    mtp_hidden_norm: str = "mtp.pre_fc_norm_hidden"
    mtp_fuse: str = "mtp.fc"
    mtp_norm: str = "mtp.norm"

    layers: str = "model.layers"
    """A part of layer i is named "{layers}.{first_layer + i}.{part}", with one of the parts below."""
    first_layer: int = 0
    attention_norm: str = "input_layernorm"
    post_attention_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    post_mlp_norm: str = ""
    layer_scale: str = "layer_scalar"  # whole

    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    qkv: str = "self_attn.qkv_proj"
    output_gate: str = "self_attn.q_proj.gate"  # a view of the queries' projection, unless a family has it apart
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    sinks: str = "self_attn.sinks"  # whole
    out: str = "self_attn.o_proj"

    conv_in: str = "conv.in_proj"
    conv: str = "conv.conv"
    conv_out: str = "conv.out_proj"

    delta_qkv: str = "linear_attn.in_proj_qkv"
    delta_z: str = "linear_attn.in_proj_z"
    delta_b: str = "linear_attn.in_proj_b"
    delta_a: str = "linear_attn.in_proj_a"
    delta_conv: str = "linear_attn.conv1d"
    delta_rates: str = "linear_attn.A_log"  # whole
    delta_dt_bias: str = "linear_attn.dt_bias"  # whole
    delta_norm: str = "linear_attn.norm"
    delta_out: str = "linear_attn.out_proj"

    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    gate_up: str = "mlp.gate_up_proj"
    down: str = "mlp.down_proj"

    router: str = "mlp.gate"
    expert_gate: str = "mlp.experts.gate_proj"
    expert_up: str = "mlp.experts.up_proj"
    expert_gate_up: str = "mlp.experts.gate_up_proj"
    expert_down: str = "mlp.experts.down_proj"
    shared_gate: str = "mlp.shared_expert.gate_proj"
    shared_up: str = "mlp.shared_expert.up_proj"
    shared_down: str = "mlp.shared_expert.down_proj"
    shared_router: str = "mlp.shared_expert_gate"

    # Gemma 4's experts beside the MLP, and its per-layer inputs.
    router_norm: str = "router.scale"  # whole
    expert_scales: str = "router.per_expert_scale"  # whole
    experts_norm: str = "pre_feedforward_layernorm_2"
    post_dense_norm: str = "post_feedforward_layernorm_1"
    post_experts_norm: str = "post_feedforward_layernorm_2"
    per_layer_gate: str = "per_layer_input_gate"
    per_layer_out: str = "per_layer_projection"
    post_per_layer_norm: str = "post_per_layer_input_norm"

    def in_layer(self, index: int, part: str) -> str:
        return f"{self.layers}.{self.first_layer + index}.{part}"
