"""The HTTP server: one module per wire protocol."""
