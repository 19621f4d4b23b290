"""A small language model, which drafts one token in each of its passes."""
