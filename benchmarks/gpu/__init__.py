"""`make bench-gpu`: measures a GPU beside llama.cpp, on random models of real shapes, and fills docs/gpu.md."""
