"""Reads and writes Parquet files a batch at a time. It needs the `tables` extra."""
