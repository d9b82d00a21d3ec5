"""Tiny random checkpoints of every architecture, written by transformers and kept on disk.

`tiny_model("qwen3", num_hidden_layers=1)` returns a folder. Only the first call for a recipe
imports torch. No size is a multiple of a kernel's tile, unless `aligned=True` asks for sizes that
can be quantised in groups of 32.
"""

import hashlib
import json
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CACHE = Path(os.environ.get("WARMTURN_TEST_CACHE", Path(__file__).parents[1] / "build" / "tiny"))
REVISION = 1  # Raise this when a change below alters the files.

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, START_OF_TURN, END_OF_TURN = range(3)
VOCAB_SIZE = 331

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

CORPUS = """system user assistant. You are a helpful assistant. Hello, how are you today?
The quick brown fox jumps over the lazy dog, and then the other one answers the question.
What is the capital of France? Tell me a story about the weather in the mountains this evening."""

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 106,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 2048,
    "bos_token_id": START_OF_TURN,
    "eos_token_id": END_OF_TURN,
    "pad_token_id": END_OF_TEXT,
}
ALIGNED = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}

RECIPES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": False},
}


def tiny_model(family="llama", *, seed=0, dtype="float32", aligned=False, **overrides) -> Path:
    """The folder of a checkpoint. `overrides` are config keys. Copy it before changing it."""
    settings = {**COMMON, **RECIPES[family], **(ALIGNED if aligned else {}), **overrides}
    recipe = json.dumps([REVISION, version("transformers"), settings, seed, dtype], sort_keys=True)
    folder = CACHE / f"{family}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        try:
            _write_model(draft, settings, seed, dtype)
            _write_tokenizer(draft)
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # Or else another process wrote it meanwhile.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def reference_model(folder):
    """The checkpoint in transformers, in float32 with plain attention."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def _write_model(folder, settings, seed, dtype):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.add_(torch.randn_like(weight), alpha=0.2)
            else:
                gain = 2.0 if "lm_head" in name or "embed_tokens" in name else 1.2
                weight.normal_(std=gain / weight.shape[-1] ** 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)


def _write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[START_OF_TURN],
        "eos_token": SPECIAL_TOKENS[END_OF_TURN],
        "pad_token": SPECIAL_TOKENS[END_OF_TEXT],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
