"""Which file builds which `model_type`."""

from collections.abc import Callable

from warmturn.checkpoints.base import Checkpoint
from warmturn.errors import ModelError
from warmturn.models import llama
from warmturn.models.config import Config
from warmturn.models.model import Model
from warmturn.models.weights import Scope

FAMILIES: dict[str, Callable[[Config, Scope], Model]] = {
    "llama": llama.build,
}

GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def build_model(checkpoint: Checkpoint, max_model_len: int | None = None) -> Model:
    """Declares the checkpoint's layers, reading no weights but its small vectors.

    `max_model_len` settles the rope scalings that would otherwise follow a sequence's length.
    """
    config = Config(checkpoint.name, checkpoint.config, max_model_len)
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} is of the architecture {model_type!r}, which warmturn does not "
            f"run: choose one of {', '.join(sorted(FAMILIES))}."
        )
    classes = config.items("architectures", str) if "architectures" in config else []
    if classes and not any(name.endswith(GENERATING_CLASSES) for name in classes):
        raise ModelError(
            f"{checkpoint.name} is a {classes[0]}, which does not generate text: "
            "choose a causal language model."
        )
    config.require(is_causal=True, rope_interleaved=False, attn_logit_softcapping=None)
    return FAMILIES[model_type](config, Scope(checkpoint))
