"""Safetensors that are quantised already: AWQ, GPTQ, compressed-tensors, FP8, and gpt-oss in MXFP4."""
