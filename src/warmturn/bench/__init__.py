"""Measuring an engine, and the machine it runs on."""
