"""Draft models that predict one token a pass from a hidden state: EAGLE-3, MTP heads and assistants."""
