"""Reads CSV and TSV as spreadsheets, programs and people write them."""
