"""Search, sampling and scheduling, in token ids, over any engine."""
