"""Speed measurements and their reports."""
