"""Drafters, which propose tokens for the target to verify, and the kinds of draft model that they run."""
