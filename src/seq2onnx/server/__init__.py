"""An HTTP server with OpenAI's completions interface. It needs the `serve` extra."""
