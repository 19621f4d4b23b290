"""Finds, checks, loads and times draft models. What all kinds have in common is written here, once."""
