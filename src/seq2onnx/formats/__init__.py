"""Describes what an exported folder holds: the manifest, the schema, and the family and tokenizer tables."""
