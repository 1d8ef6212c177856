"""Turns a checkpoint into a checked, published folder."""
