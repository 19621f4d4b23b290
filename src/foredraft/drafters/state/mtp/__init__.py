"""The multi-token prediction (MTP) head that Qwen3.5 and its successors carry in their own checkpoints."""
