"""What a model file needs of a checkpoint, whichever format it is in."""

from abc import ABC, abstractmethod
from typing import Any

from warmturn.checkpoints.tensor import StoredTensor


class Checkpoint(ABC):
    """A text model's settings and tensors, under the names transformers gives them on disk."""

    name: str  # As the user gave it.
    config: dict[str, Any]  # config.json; of a multimodal model, the text part.

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """The tensor of this name. Raises `ModelError` if it is missing or has another shape."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes whenever any weight does."""
