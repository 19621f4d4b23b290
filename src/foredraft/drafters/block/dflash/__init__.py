"""DFlash and its successors, DSpark and DFlash2."""
