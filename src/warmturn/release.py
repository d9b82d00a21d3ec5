"""The version of warmturn that is installed."""


def release() -> str:
    from importlib.metadata import PackageNotFoundError, version  # Slow to import.

    try:
        return version("warmturn")
    except PackageNotFoundError:
        return "unknown (not installed)"
