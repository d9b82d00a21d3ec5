"""The C++ backend: exact, and tuned for CPUs."""

from warmturn.backends.native.backend import NativeBackend

__all__ = ["NativeBackend"]
