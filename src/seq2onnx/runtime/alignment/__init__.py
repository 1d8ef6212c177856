"""Word alignments, from the cross-attention heads that look at the source of each output token."""
