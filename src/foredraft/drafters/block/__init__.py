"""Draft models that predict a block of tokens in one pass: DFlash and its successors, D²SD and FlexDraft."""
