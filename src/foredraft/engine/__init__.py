"""The engine: one loop that schedules, drafts, verifies and commits, for every method."""
