"""The names that llama.cpp gives to a model's tensors."""

from dataclasses import replace

from foredraft.models.names import TensorNames

ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
ROPE_TENSORS = (ROPE_DIVISORS, *LONGROPE.values())
"""These are read with the header, as settings."""

NAMES = TensorNames(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    layers="blk",
    attention_norm="attn_norm",
    query="attn_q",
    key="attn_k",
    value="attn_v",
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    out="attn_output",
    mlp_norm="ffn_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    post_attention_norm="post_attention_norm",
    post_mlp_norm="post_ffw_norm",
    layer_scale="layer_output_scale.weight",
    qkv="attn_qkv",
    sinks="attn_sinks.weight",
    gate_up="ffn_up",
    conv_in="shortconv.in_proj",
    conv="shortconv.conv",
    conv_out="shortconv.out_proj",
    delta_qkv="attn_qkv",
    delta_z="attn_gate",
    delta_b="ssm_beta",
    delta_a="ssm_alpha",
    delta_conv="ssm_conv1d",
    delta_rates="ssm_a",
    delta_dt_bias="ssm_dt.bias",
    delta_norm="ssm_norm",
    delta_out="ssm_out",
    router="ffn_gate_inp",
    expert_gate="ffn_gate_exps",
    expert_up="ffn_up_exps",
    expert_gate_up="ffn_gate_up_exps",
    expert_down="ffn_down_exps",
    shared_gate="ffn_gate_shexp",
    shared_up="ffn_up_shexp",
    shared_down="ffn_down_shexp",
    shared_router="ffn_gate_inp_shexp",
    router_norm="ffn_gate_inp.scale",
    expert_scales="ffn_down_exps.scale",
    experts_norm="pre_ffw_norm_2",
    post_dense_norm="post_ffw_norm_1",
    post_experts_norm="post_ffw_norm_2",
    per_layer_embedding="per_layer_token_embd",
    per_layer_projection="per_layer_model_proj",
    per_layer_norm="per_layer_proj_norm",
    per_layer_gate="inp_gate",
    per_layer_out="proj",
    post_per_layer_norm="post_norm",
)


def with_mtp(names: TensorNames, layers: int) -> TensorNames:
    """An MTP head is stored as one more block, after the model's own `layers`."""
    own = names.in_layer(layers, "nextn")
    return replace(
        names,
        mtp_layers=names.layers,
        mtp_first_layer=layers,
        mtp_embedding_norm=f"{own}.enorm",
        mtp_hidden_norm=f"{own}.hnorm",
        mtp_fuse=f"{own}.eh_proj",
        mtp_norm=f"{own}.shared_head_norm",
    )
