"""Drafters, which guess tokens for the scheduler to check. A wrong guess only costs time."""

from warmturn.engine.speculation.driver import Speculation

__all__ = ["Speculation"]
