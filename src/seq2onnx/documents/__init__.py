"""Reads a document as segments of text, and writes their translations back into it. It knows no model."""
