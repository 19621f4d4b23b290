"""A small model that drafts for a target with another tokenizer, by translating through the bytes of the text."""
