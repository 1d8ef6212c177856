"""Checks an export: its files, each graph against itself, and each graph against the source checkpoint."""
