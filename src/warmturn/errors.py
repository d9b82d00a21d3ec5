"""The errors users see. Each message gives the cause in the user's own figures, then the remedy."""


class WarmturnError(Exception):
    """Something failed that was not the caller's fault. Commands exit with code 1."""


class InputError(WarmturnError, ValueError):
    """The caller asked for something that cannot be done. Commands exit with code 2."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(InputError):
    """An engine option is wrong, or does not suit this model or machine."""


class ModelError(InputError):
    """A model or adapter cannot be found, read or run."""


class ContextLengthError(InputError):
    """A prompt does not fit the context. The message begins with "prompt is too long"."""


class EngineError(WarmturnError):
    """The engine has stopped or died."""
