"""How another process finds the same model."""

from dataclasses import dataclass

from warmturn.checkpoints import Checkpoint, open_checkpoint
from warmturn.models.model import Model
from warmturn.models.registry import build_model


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None = None
    max_model_len: int | None = None
    mtp: bool = False

    def open(self) -> Checkpoint:
        return open_checkpoint(self.name, revision=self.revision)

    def build(self, checkpoint: Checkpoint) -> Model:
        return build_model(checkpoint, self.max_model_len, mtp=self.mtp)
