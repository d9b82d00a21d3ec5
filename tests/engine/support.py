"""Prompts, adapters and comparisons that the engine's and the API's tests share."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from tests.tiny import VOCAB_SIZE
from warmturn import GenerationConfig
from warmturn.checkpoints import open_checkpoint
from warmturn.models import build_model


def greedy(max_new_tokens=None, **fields):
    return GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False, **fields)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE, count).tolist()


def bits(output):
    """All of an answer. Equal log-probabilities mean equal logits."""
    return output.choices, output.probabilities, output.prompt_logprobs, output.prompt_top_logprobs


def write_adapter(folder, model, seed, rank=4):
    """A PEFT adapter with random weights on every projection."""
    rng, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in build_model(open_checkpoint(model)).modules.items():
        if module.endswith("_proj"):
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                weight = rng.normal(0, 0.1, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{half}.weight"] = weight
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def edited_model(folder, model, file, **changes):
    """A copy of a model with these keys changed in one of its JSON files."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder
