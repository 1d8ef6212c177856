"""Excel workbooks. They need the `tables` extra."""
