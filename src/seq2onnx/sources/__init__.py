"""Finds a model's files on the Hub, at a local path or in the cache."""
