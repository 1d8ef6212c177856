"""Where a model comes from: the Hub, a local path, or the cache."""
