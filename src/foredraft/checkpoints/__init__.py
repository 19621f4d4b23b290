"""Tensors by name, from safetensors, GGUF files and PEFT adapters, on disk or on the hub."""
