"""Sends a trace to a live server, and measures each request."""
