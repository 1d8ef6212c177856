"""Stand-ins for Transformers 4.57's `pipeline` and `AutoModelForSeq2SeqLM`, as thin layers over `Model`."""
