"""FlexDraft, in which the target's own last layers draft a block of tokens."""
