"""Serves models over HTTP with OpenAI's completions and chat API. It needs the `serve` extra."""
