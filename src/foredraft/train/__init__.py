"""Training drafters: the data, the loop, and the part that belongs to each method."""
