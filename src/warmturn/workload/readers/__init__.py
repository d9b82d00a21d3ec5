"""Reads traces in every supported format, recognised by content."""

from warmturn.workload.readers.options import FORMATS, ReadOptions
from warmturn.workload.readers.read import read_trace

__all__ = ["FORMATS", "ReadOptions", "read_trace"]
