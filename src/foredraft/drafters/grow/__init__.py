"""Grows the draft trees of a whole batch, as arrays, from any draft model."""
