"""The C++ backend: exact, and tuned for CPUs."""
