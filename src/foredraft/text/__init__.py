"""Text and token ids: tokenizers, chat templates, streaming, and the formats of tool calls and reasoning."""
