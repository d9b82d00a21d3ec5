"""The HTTP server. Each wire protocol is a translation to one `Request` and its `Generation`."""
