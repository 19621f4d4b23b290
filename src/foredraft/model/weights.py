"""A decoder's weights, moved from a checkpoint into a back end's layout a few megabytes at a time."""

from dataclasses import dataclass

import torch

from foredraft.model.checkpoint import Checkpoint
from foredraft.model.config import ModelConfig
from foredraft.ops.backend import Backend, Matrix, Norm


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in (self.qkv, self.out, self.gate_up, self.down))


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    norm: Norm
    head: Matrix
    embedding: Matrix
    """The same object as `head` when the two are tied."""

    @property
    def pass_bytes(self) -> int:
        """What one pass reads."""
        return sum(layer.nbytes for layer in self.layers) + self.head.nbytes

    @property
    def nbytes(self) -> int:
        return self.pass_bytes + (0 if self.embedding is self.head else self.embedding.nbytes)


def load_weights(config: ModelConfig, checkpoint: Checkpoint, backend: Backend, *, int8: bool) -> Weights:
    """Matrices keep the checkpoint's precision unless `int8`, and are made in the order that a pass reads them."""
    hidden, inner, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def norm(name: str, size: int = hidden) -> Norm:
        return Norm(checkpoint.read(f"{name}.weight", [size]), config.norm_eps)

    def matrix(parts: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        """Stack the named layers, each with its number of outputs."""
        dtypes = {checkpoint.dtype(f"{name}.weight") for name in parts}
        dtype = torch.int8 if int8 else dtypes.pop() if len(dtypes) == 1 else torch.float32
        chunks = [checkpoint.read_chunks(f"{name}.weight", [size, inputs]) for name, size in parts.items()]
        result = backend.matrix(sum(parts.values()) // (1 + gated), inputs, dtype, gated=gated)
        offset = 0
        for part, size in zip(chunks, parts.values(), strict=True):
            for first_row, rows in part:
                result.load(offset + first_row, rows)
            offset += size
        if bias:
            result.load_bias(torch.cat([checkpoint.read(f"{name}.bias", [size]) for name, size in parts.items()]))
        return result

    def layer(name: str) -> Layer:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=matrix(qkv, hidden, bias=config.qkv_bias),
            query_norm=norm(f"{attention}.q_norm", config.head_dim) if config.qk_norm else None,
            key_norm=norm(f"{attention}.k_norm", config.head_dim) if config.qk_norm else None,
            out=matrix({f"{attention}.o_proj": hidden}, queries, bias=config.out_bias),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            gate_up=matrix(gate_up, hidden, bias=config.mlp_bias, gated=True),
            down=matrix({f"{mlp}.down_proj": hidden}, inner, bias=config.mlp_bias),
        )

    def stored_head_differs() -> bool:
        """Some checkpoints claim a tied head and store one that was trained apart. transformers then uses that."""
        if "lm_head.weight" not in checkpoint:
            return False
        both = (checkpoint.read_chunks(f"{name}.weight", [vocabulary, hidden]) for name in ("lm_head", table))
        return not all(torch.equal(head, embedding) for (_, head), (_, embedding) in zip(*both, strict=False))

    table = "model.embed_tokens"
    layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
    tied = config.tied_head and not stored_head_differs()
    head = matrix({table if tied else "lm_head": vocabulary}, hidden)
    return Weights(layers, norm("model.norm"), head, head if tied else matrix({table: vocabulary}, hidden))
