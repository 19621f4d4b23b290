"""An assistant in a GGUF file. llama.cpp's converter drops the clusters, so its whole head is computed."""

from dataclasses import replace

from foredraft.checkpoints.fields import count
from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.keys import Keys
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.state.assistant.config import GGUF_ARCHITECTURE, AssistantConfig
from foredraft.models.families import gemma4
from foredraft.models.gguf import check_header, own_metadata, read_layers

_KEYS = gemma4.GGUF.keys | Keys(used=["embedding_length_out"])
_LAYOUT = replace(gemma4.GGUF, architecture=GGUF_ARCHITECTURE, keys=_KEYS)


def read_assistant_gguf(name: str, file: GgufFile) -> tuple[AssistantConfig, Checkpoint]:
    check_header(file, _LAYOUT)
    ordinary = {f"{GGUF_ARCHITECTURE}.{key}": 0 for key in ("nextn_predict_layers", "attention.shared_kv_layers")}
    fields = {"model_type": "gemma4_text", "vocab_size": len(file.metadata.get("tokenizer.ggml.tokens", ()))}
    decoder, checkpoint = read_layers(name, replace(file, metadata=file.metadata | ordinary), _LAYOUT, fields)
    target_hidden_size = count(own_metadata(file, GGUF_ARCHITECTURE), "embedding_length_out")
    return AssistantConfig(decoder=decoder, target_hidden_size=target_hidden_size, prefix="nextn."), checkpoint
