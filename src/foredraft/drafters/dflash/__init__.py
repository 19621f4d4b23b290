"""DFlash's block-diffusion drafter, and D²SD, which joins two of them."""

from foredraft.drafters.dflash.drafter import DFlashDrafter as DFlashDrafter  # Released name.
