"""Prepares weights for the lower precisions: it calibrates, rescales and rounds them, and writes no file."""
