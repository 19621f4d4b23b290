"""Gemma 4's assistant: a few small layers that read the target's own keys and values."""
