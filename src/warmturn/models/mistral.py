"""Mistral: Llama with an optional window on every layer."""

from warmturn.models.blocks import (
    FULL,
    SLIDING,
    Ropes,
    attention,
    block,
    decoder,
    layer_scopes,
    mlp,
)
from warmturn.models.config import Config
from warmturn.models.model import Model
from warmturn.models.weights import Scope


def build(config: Config, root: Scope) -> Model:
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    usual = SLIDING if "sliding_window" in config else FULL
    types = config.layer_types([FULL, SLIDING], [usual] * config.layers)
    ropes = Ropes(config)
    layers = [
        block(
            config,
            scope,
            attention(config, scope / "self_attn", ropes, layer_type),
            mlp(config, scope / "mlp"),
        )
        for scope, layer_type in zip(layer_scopes(config, root), types, strict=True)
    ]
    return decoder(config, root, layers)
