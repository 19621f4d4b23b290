"""Measures trained drafters' tokens per step, by prompt category and in their papers' ablations."""
