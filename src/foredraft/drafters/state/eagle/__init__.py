"""EAGLE-3 (Li et al., arXiv 2503.01840): one decoder layer that drafts from the target's hidden states."""
