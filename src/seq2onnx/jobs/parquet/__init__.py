"""Parquet files, read and written a batch at a time. They need the `tables` extra."""
