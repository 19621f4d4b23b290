"""Prompt lookup, which drafts from the text itself and needs no model."""
