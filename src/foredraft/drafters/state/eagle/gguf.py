"""An EAGLE-3 drafter in a GGUF file, as llama.cpp's converter writes it."""

from dataclasses import asdict, replace

from foredraft.checkpoints.fields import count, flag
from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.keys import Keys
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.loading.draft_vocab import D2T
from foredraft.drafters.state.eagle.config import (
    GGUF_ARCHITECTURE,
    EagleConfig,
    EagleNames,
    as_eagle_layer,
    layer_ids,
    variant,
)
from foredraft.models.family import GgufLayout
from foredraft.models.gguf import check_header, own_metadata, read_layers
from foredraft.models.gguf_names import NAMES

_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
_KEYS = Keys(used=("target_layers", "target_hidden_size", *_FLAGS))
_LAYOUT = GgufLayout(GGUF_ARCHITECTURE, interleaved_rope=True, keys=_KEYS, defaults={"rope.freq_base": 10_000.0})
_NAMES = replace(EagleNames(**asdict(NAMES)), layers="blk.0", hidden_norm="attn_norm_2", joined_norm="enc.output_norm")


def read_eagle_gguf(name: str, file: GgufFile) -> tuple[EagleConfig, Checkpoint]:
    check_header(file, _LAYOUT)
    metadata = own_metadata(file, GGUF_ARCHITECTURE)
    if (layers := count(metadata, "block_count")) != 1:
        raise variant("block_count", layers)
    vocab_size = count(metadata, "vocab_size", default=len(file.metadata.get("tokenizer.ggml.tokens", ())))
    decoder, checkpoint = read_layers(name, file, _LAYOUT, {"model_type": "llama", "vocab_size": vocab_size})
    config = EagleConfig(
        decoder=as_eagle_layer(decoder, _NAMES, decoder.sliding_window),
        draft_vocab_size=checkpoint.shape(D2T)[0] if D2T in checkpoint else vocab_size,
        target_hidden_size=count(metadata, "target_hidden_size", default=decoder.hidden_size),
        entered_layers=layer_ids(metadata, "target_layers"),
        **{name: flag(metadata, name) for name in _FLAGS},
    )
    return config, checkpoint
