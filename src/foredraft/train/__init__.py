"""Trains drafters: `data` makes the training data, `trainer` runs the loop, and `recipes` has each method's part."""
