"""Finds the cheapest cluster that meets latency targets, by simulating candidates."""
