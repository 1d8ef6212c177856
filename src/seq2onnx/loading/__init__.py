"""Turns a model's name into a model that generates."""
