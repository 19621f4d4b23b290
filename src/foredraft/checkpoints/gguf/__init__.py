"""llama.cpp's file format, which holds a model's settings, tokenizer and tensors together."""
