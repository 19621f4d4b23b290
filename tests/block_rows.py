"""Rows that attend in both directions, as a block drafter's do."""


def add_block(rows, tokens, prefix, first_slot):
    """Add rows to the latest sequence that all see one another. They follow `prefix` slots."""
    slots = range(first_slot, first_slot + len(tokens))
    rows.sequences += [len(rows.tables) - 1] * len(tokens)
    rows.tokens += tokens
    rows.positions += range(prefix, prefix + len(tokens))
    rows.slots += slots
    rows.prefixes += [prefix] * len(tokens)
    rows.ancestor_slots += [list(slots)] * len(tokens)
