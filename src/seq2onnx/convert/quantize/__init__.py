"""Lower precisions: arrays and specs in, arrays and specs out."""
