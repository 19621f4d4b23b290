"""Turns schemas, patterns and tools into llguidance's grammars, and compiles those where a bad one can do no harm."""
