"""The one loop: schedule, draft, verify, commit."""
