"""Scheduling and caching decisions: no I/O, no clock, no tensors."""
