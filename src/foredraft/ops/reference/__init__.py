"""The reference back end in plain PyTorch. It is the specification of each operation."""
