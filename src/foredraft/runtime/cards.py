"""Describes a model from its headers alone, for the server's lists."""

import hashlib
from typing import Any

from foredraft.models.source import ModelSource
from foredraft.text.chat_format import ChatFormat
from foredraft.text.tokenizer import main_template, read_chat_templates


def model_card(source: ModelSource) -> dict[str, Any]:
    """The weights are downloaded if they have not been."""
    statuses = [path.stat() for path in source.files.paths()]
    template, spec = main_template(read_chat_templates(source.vocabulary)), source.config
    return {
        "bytes": sum(status.st_size for status in statuses),
        "modified": max(status.st_mtime for status in statuses),
        "digest": hashlib.sha256(ascii([(each.st_size, each.st_mtime_ns) for each in statuses]).encode()).hexdigest(),
        "format": "gguf" if source.files.gguf else "safetensors",
        "family": spec.architecture,
        "parameters": source.parameter_count,
        "quantization": source.quantized.name if source.quantized else "",
        "context": spec.context_limit(None),
        "hidden_size": spec.hidden_size,
        "sampling": dict(spec.sampling_defaults),
        "template": template,
    }


def with_capabilities(card: dict[str, Any]) -> dict[str, Any]:
    """Add what the template can do. Finding that out renders it, which a start does not wait for."""
    chat_format = ChatFormat(card["template"]) if card["template"] else None
    return card | {
        "tools": bool(chat_format and chat_format.knows_tool_format),
        "thinking": bool(chat_format and chat_format.tags),
    }
