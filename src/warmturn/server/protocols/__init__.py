"""The wire protocols. Each reads its request into a `Request` and writes from a `Generation`."""
