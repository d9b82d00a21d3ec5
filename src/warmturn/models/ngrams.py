"""Qwen4's table of hashed n-grams, which may be split into hundreds of shards."""

import math
from collections.abc import Iterator
from itertools import accumulate, count, islice

from warmturn.checkpoints.composite import Joined
from warmturn.errors import ModelError
from warmturn.models.config import Config
from warmturn.models.ops import NgramHead, NgramTable
from warmturn.models.weights import Matrix, Part, Scope


def ngram_table(config: Config, scope: Scope, order: int) -> NgramTable:
    """`order` counts the tables before this one. Each head of each has its own prime size."""
    longest, per_length = config.size("ngram_size", 3, least=2), config.size("heads_per_ngram", 8)
    total = (longest - 1) * per_length
    width = config.size("ple_embed_dim", config.size("hidden_size"))
    if width % total:
        config.reject("ple_embed_dim", f"a multiple of the {total} n-gram heads")
    stored = _integers(scope, "ngram_heads_vocab_sizes", total)
    sizes = list(islice(_primes(config), order * total, (order + 1) * total))
    if any(stored) and stored != sizes:  # A preview's tensors are all zeros.
        config.reject("ngram_vocab_size_base", f"what gives the stored head size of {stored[0]}")
    starts = [0, *accumulate(sizes)]
    heads = tuple(NgramHead(2 + i // per_length, starts[i], sizes[i]) for i in range(total))
    multiple = config.size("make_ngram_vocab_size_divisible_by", 128)
    rows = -(-starts[-1] // multiple) * multiple
    table = _table(config, scope / "ngram_embedding", rows, width // total)
    return NgramTable(table, heads, _multipliers(config, scope, longest), _separator(config))


def _primes(config: Config) -> Iterator[int]:
    least = config.size("ngram_vocab_size_base", 20_000_000, least=2)
    return (n for n in count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _integers(scope: Scope, name: str, size: int) -> list[int]:
    return [int(value) for value in scope.tensor(name, size).read(0, size)]


def _multipliers(config: Config, scope: Scope, size: int) -> tuple[int, ...]:
    values = _integers(scope, "layer_multipliers", size)
    if not all(0 <= value * (config.size("vocab_size") - 1) < 1 << 63 for value in values):
        raise ModelError(
            f"{scope.prefix}layer_multipliers of {config.model} would overflow 63 bits: "
            "download the model again."
        )
    return tuple(values)


def _separator(config: Config) -> int:
    ids = config.values.get("eos_token_id")
    first = (
        config.with_values({"eos_token_id": ids[0]}) if isinstance(ids, list) and ids else config
    )
    if first.size("eos_token_id", least=0) >= config.size("vocab_size"):
        config.reject("eos_token_id", "within the vocabulary")
    return first.size("eos_token_id", least=0)


def _table(config: Config, scope: Scope, rows: int, width: int) -> Matrix:
    if "weight" in scope:
        weight = scope.tensor("weight", rows, width)
    else:
        each = -(-rows // config.size("split_ngram_parts", 512))
        shards = [
            scope.tensor(f"shard_{index}.weight", min(each, rows - start), width)
            for index, start in enumerate(range(0, rows, each))
        ]
        weight = Joined(f"{scope.prefix}weight", shards)
    return Matrix((Part(scope.prefix.rstrip("."), weight),), min_bits=8, adaptable=False, ple=True)
