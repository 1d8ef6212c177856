"""Implements search, sampling and batch scheduling on token ids, for any inference engine."""
