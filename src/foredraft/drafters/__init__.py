"""What to guess. Each drafter implements `base.Drafter`."""
