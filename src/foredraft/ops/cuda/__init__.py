"""The CUDA back end. Only this package imports Triton, and only a GPU that is to be used imports this package."""
