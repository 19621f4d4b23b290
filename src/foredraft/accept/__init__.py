"""The rules that decide which draft tokens are accepted. They are pure functions, with no model and no cache."""
