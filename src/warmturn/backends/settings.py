"""The engine options that a backend is built with, all resolved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BackendSettings:
    device: str = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["none", "int8", "int4"] = "none"
    threads: int = 1
    max_num_batched_tokens: int = 512
    max_loras: int = 0
    max_lora_rank: int = 16
    on_load: Callable[[int, int], None] | None = None
    """Called with the bytes of weights loaded so far, and their total."""
