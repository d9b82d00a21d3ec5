"""Llama 1 to 3, and the many models that share its layout, such as SmolLM2 and TinyLlama."""

from warmturn.models.blocks import FULL, Ropes, attention, block, decoder, layer_scopes, mlp
from warmturn.models.config import Config
from warmturn.models.model import Model
from warmturn.models.weights import Scope


def build(config: Config, root: Scope) -> Model:
    config = config.with_defaults(max_position_embeddings=2048)
    ropes = Ropes(config)
    layers = [
        block(
            config,
            scope,
            attention(config, scope / "self_attn", ropes, FULL),
            mlp(config, scope / "mlp", bias=config.flag("mlp_bias")),
        )
        for scope in layer_scopes(config, root)
    ]
    return decoder(config, root, layers)
