"""The CUDA back end. Its kernels import Triton, so `backend` is imported only for a GPU that is to be used."""
