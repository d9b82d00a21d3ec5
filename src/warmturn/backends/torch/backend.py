"""Runs a model file on torch tensors, one operation at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from warmturn.backends.base import Footprint, Span
from warmturn.backends.settings import BackendSettings
from warmturn.backends.torch.cache import Cache
from warmturn.backends.torch.ops import TorchOps
from warmturn.backends.torch.step import Step
from warmturn.backends.torch.weights import Weights
from warmturn.checkpoints.adapter import Adapter
from warmturn.errors import ConfigError
from warmturn.models import Model


class TorchBackend:
    """Weights, keys and values have the chosen dtype. All between operations is float32."""

    def __init__(self, model: Model, settings: BackendSettings) -> None:
        if settings.quantization != "none":
            raise ConfigError(
                f"The torch backend cannot quantise to {settings.quantization}: "
                "leave quantization out, or use the native backend.",
                param="quantization",
            )
        self._model, self._settings = model, settings
        self.device = _find_device(settings.device)
        self._dtype = _choose_dtype(settings.dtype, self.device)
        self._weights = Weights(model, self.device, getattr(torch, self._dtype))
        self._cache = Cache(model, self.device, getattr(torch, self._dtype))
        self._step = Step.of([], [], self.device)
        self._hidden = torch.empty(0)
        self.footprint = Footprint(self._weights.bytes, self._cache.block_bytes)

    def load(self, num_blocks: Sequence[int]) -> None:
        torch.set_num_threads(self._settings.threads)
        try:
            self._weights.load(self._settings.on_load)
            self._cache.reserve(num_blocks)
        except torch.OutOfMemoryError as error:
            self.close()
            raise ConfigError(
                f"{self.device} has too little free memory for {self._weights.bytes / 1e9:.1f} GB "
                "of weights and the KV cache: lower kv_cache_tokens or choose a smaller model."
            ) from error

    def device_memory(self) -> tuple[int, int] | None:
        """The GPU's free and total bytes, or None where the model lies in host memory."""
        return torch.cuda.mem_get_info(self.device) if self.device.type == "cuda" else None

    def numerics(self) -> dict[str, str]:
        return {
            "backend": "torch",
            "device": self.device.type,
            "isa": _instruction_set(self.device),
            "weights": _SHORT_NAMES[self._dtype],
            "kv": _SHORT_NAMES[self._dtype],
            "kernels": str(torch.__version__),
        }

    @torch.inference_mode()
    def copy_block(self, group: int, source: int, target: int) -> None:
        self._cache.copy_block(group, source, target)

    @torch.inference_mode()
    def forward(self, tokens: Sequence[int], spans: Sequence[Span]) -> None:
        self._step = Step.of(tokens, spans, self.device)
        ops = TorchOps(self._weights, self._cache, self._step)
        x = self._model.embedding(ops)
        for layer in self._model.layers:
            x = layer(ops, x)
        self._hidden = x

    @torch.inference_mode()
    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        ops = TorchOps(self._weights, self._cache, self._step.only(rows))
        return self._model.head(ops, self._hidden[list(rows)]).cpu().numpy()

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        if not 0 <= slot < self._settings.max_loras:
            raise IndexError(f"adapter slot {slot} of {self._settings.max_loras}")
        self._weights.set_adapter(slot, adapter)

    def close(self) -> None:
        self._weights.clear()
        self._cache.clear()
        self._hidden = torch.empty(0)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


_SHORT_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


def _find_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in present:
        raise ConfigError(
            f"PyTorch {torch.__version__} finds no device {name!r} that warmturn can use here: "
            f"set device to {' or '.join(present)}.",
            param="device",
        )
    return torch.device(name)


def _choose_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    predates_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return "float16" if predates_bfloat16 else "bfloat16"


def _instruction_set(device: torch.device) -> str:
    if device.type == "cuda":
        return "sm{}{}".format(*torch.cuda.get_device_capability(device))
    return torch.backends.cpu.get_cpu_capability().lower()
