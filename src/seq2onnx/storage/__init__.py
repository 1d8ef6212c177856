"""Where files are and what they hold: all that the build side and the run side share, besides the tokenizer."""
