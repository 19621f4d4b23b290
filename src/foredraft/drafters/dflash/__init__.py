"""DFlash's block-diffusion drafter, and D²SD, which joins two of them."""
