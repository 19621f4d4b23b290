"""The Triton kernels, each with the function that launches it. None of them makes the host wait."""
