"""The HTTP server. Only `server` can be imported without the `serve` extra."""
