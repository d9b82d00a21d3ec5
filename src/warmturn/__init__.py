"""Serve language models to multi-turn agents: warm, exact and fast."""
