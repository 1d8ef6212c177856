"""Checks an export: its files, its graphs' consistency, and their agreement with the source checkpoint."""
