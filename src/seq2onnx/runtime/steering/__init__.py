"""Turns the `choices`, `glossary` and `protect` options into constraints on the generated tokens."""
