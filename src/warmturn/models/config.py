"""A checkpoint's config.json, read one checked value at a time."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from warmturn.errors import ModelError
from warmturn.models.ops import Activation

MAX_LAYERS = 1024
MAX_SIZE = 2**31 - 1
MAX_NUMBER = 1e18

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}


@dataclass(frozen=True)
class Config:
    """A null value counts as absent. A getter with no default requires its key."""

    model: str
    values: Mapping[str, Any]
    max_model_len: int | None = None
    mtp: bool = False  # Whether to declare the multi-token prediction layer too.

    def with_defaults(self, **defaults: Any) -> "Config":
        """Real files leave out what equals the family's default. A null they hold stays null."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values={**self.values, **values})

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    @property
    def layers(self) -> int:
        count = self.size("num_hidden_layers")
        if count > MAX_LAYERS:
            self.reject("num_hidden_layers", f"{MAX_LAYERS} at most")
        return count

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= MAX_SIZE:
            self.reject(key, f"a whole number from {least} to {MAX_SIZE:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value <= MAX_NUMBER:
            self.reject(key, f"a number above 0, up to {MAX_NUMBER:.0e}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self.reject(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, " or ".join(choices))
        return value

    def activation(self, key: str, default: str = "silu") -> Activation:
        return ACTIVATIONS[self.choice(key, ACTIVATIONS, default)]

    def items(self, key: str, *kinds: type, count: int | None = None) -> list[Any]:
        value = self._get(key, None)
        if not isinstance(value, list) or any(type(item) not in kinds for item in value):
            self.reject(key, f"a list of {kinds[0].__name__} values")
        if not all(abs(item) <= MAX_NUMBER for item in value if isinstance(item, int | float)):
            self.reject(key, f"a list of numbers within {MAX_NUMBER:.0e} of 0")
        if count is not None and len(value) != count:
            self.reject(key, f"a list of {count} values")
        return value

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.reject(key, "an object")
        return replace(self, values=value)

    def choices(self, key: str, known: Collection[str], default: list[str]) -> list[str]:
        """A list as long as `default`."""
        listed = self.items(key, str, count=len(default)) if key in self else default
        return [self.with_values({key: each}).choice(key, known) for each in listed]

    def layer_types(self, known: Collection[str], default: list[str]) -> list[str]:
        return self.choices("layer_types", known, default)

    def require(self, **only: object) -> None:
        """Refuses settings that change the maths, unless they are absent or have these values."""
        for key, value in only.items():
            if key in self and self.values[key] != value:
                self.refuse(key, json.dumps(value))

    def refuse(self, key: str, supported: str) -> NoReturn:
        raise ModelError(
            f"{self.model} sets {key} to {self._show(key)}, which warmturn does not implement: "
            f"choose a model where it is {supported}."
        )

    def reject(self, key: str, expected: str) -> NoReturn:
        raise ModelError(
            f"The config of {self.model} sets {key} to {self._show(key)}, but it must be "
            f"{expected}: correct it or download the model again."
        )

    def _get(self, key: str, default: object) -> Any:
        if key in self:
            return self.values[key]
        if default is None:
            raise ModelError(
                f"The config of {self.model} has no {key}: add it or download the model again."
            )
        return default

    def _show(self, key: str) -> str:
        text = json.dumps(self.values.get(key), default=str)
        return text if len(text) <= 80 else text[:77] + "..."
