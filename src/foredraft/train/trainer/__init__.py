"""The training loop, its optimiser and its processes, which are the same for every method."""
