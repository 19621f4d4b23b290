"""The decoder definition, checkpoint loading and the paged KV cache."""
