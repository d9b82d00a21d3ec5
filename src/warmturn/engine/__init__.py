"""The step loop, which drives the scheduler with a model."""
