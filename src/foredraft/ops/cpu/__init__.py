"""The CPU back end, which runs the C++ kernels and needs no PyTorch."""
