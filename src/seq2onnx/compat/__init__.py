"""Provides stand-ins for Transformers 4.57's `pipeline` and `AutoModelForSeq2SeqLM`, on top of `Model`."""
