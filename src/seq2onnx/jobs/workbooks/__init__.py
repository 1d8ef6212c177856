"""Reads and writes Excel workbooks. It needs the `tables` extra."""
