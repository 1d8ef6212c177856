"""Defines the file formats of an exported folder, and the tables of supported models and tokenizers."""
