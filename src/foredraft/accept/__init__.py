"""What to keep of a draft: pure functions, with no model and no cache."""
