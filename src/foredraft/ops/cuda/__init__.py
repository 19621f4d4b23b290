"""The CUDA back end. It needs PyTorch and Triton, so it is imported only when a GPU is about to be used."""
