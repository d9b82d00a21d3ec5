"""Tensor and pipeline parallelism: who holds what, how ranks talk, and how they start and end."""
