"""Tokens per step of trained drafters, by category and in their papers' ablations."""
