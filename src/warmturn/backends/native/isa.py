"""Choosing the instruction set at run time."""

import os
import platform

from warmturn.backends.native import _native
from warmturn.errors import ConfigError

_X86 = ["portable", "avx2", "avx512_vnni", "avx512_bf16"]
_ALLOWED = {
    "avx512": _X86,
    "avx512_vnni": _X86[:3],
    "avx2": _X86[:2],
    "neon": _X86[:1],
    "portable": _X86[:1],
}


def choose_isa() -> str:
    """The fastest kernels that this processor runs and `WARMTURN_ISA` allows."""
    supported = _native.instruction_sets()
    cap = os.environ.get("WARMTURN_ISA", "").strip().lower()
    if not cap:
        return supported[-1]
    if cap not in _ALLOWED:
        raise ConfigError(f"WARMTURN_ISA is {cap!r}: unset it, or use {', '.join(_ALLOWED)}.")
    if cap == "neon" and platform.machine().lower() not in ("aarch64", "arm64"):
        raise ConfigError(
            f"WARMTURN_ISA is 'neon', but this is an {platform.machine()} processor: "
            "unset it, or use avx512, avx2 or portable."
        )
    return [name for name in supported if name in _ALLOWED[cap]][-1]
