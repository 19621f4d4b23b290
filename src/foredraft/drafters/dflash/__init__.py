"""Block drafters: DFlash, its successors DSpark and DFlash2, and D²SD, which joins two of them."""

from foredraft.drafters.dflash.drafter import DFlashDrafter as DFlashDrafter  # Released name.
