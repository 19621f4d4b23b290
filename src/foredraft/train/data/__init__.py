"""The training data: the target's replies to the prompts, with its hidden states at every token."""
