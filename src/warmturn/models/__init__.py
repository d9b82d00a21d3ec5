"""One file per architecture, written once against `Ops`."""

from warmturn.models.model import Model
from warmturn.models.registry import build_model

__all__ = ["Model", "build_model"]
