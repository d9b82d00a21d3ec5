"""Hit rate against cache size, for a cache that evicts the least recently used token.

A token is still cached if fewer than the cache's size of other tokens were used since its last
use. That distance is computed once for each run of tokens, and answers for every size.
"""

from collections.abc import Sequence

import numpy as np

from warmturn.workload.blocks import Blocks, Ints
from warmturn.workload.sharing import Sharing


def cached_tokens(blocks: Blocks, sharing: Sharing, sizes: Sequence[int]) -> list[int]:
    """Prompt tokens found in a cache of each size, serving one request at a time."""
    user, last_user, length = _reuses(blocks, sharing)
    touched = np.concatenate([[0], (sharing.input + sharing.output).cumsum()])
    between = touched[user] - touched[last_user + 1]
    distance = between - _earlier_and_greater(last_user, length)
    return [int(np.clip(size - distance, 0, length).sum()) for size in sizes]


def _reuses(blocks: Blocks, sharing: Sharing) -> tuple[Ints, Ints, Ints]:
    """Runs of reused tokens: who uses each, who used it last, and its length. Sorted that way."""
    seen = np.flatnonzero(blocks.previous >= 0)
    user, last_user = blocks.owner[seen], blocks.owner[blocks.previous[seen]]
    ends_run = np.ones(len(seen), bool)
    ends_run[:-1] = (user[1:] != user[:-1]) | (last_user[1:] != last_user[:-1])
    user, last_user = user[ends_run], last_user[ends_run]
    end = np.minimum(blocks.end[seen[ends_run]], sharing.hashed[user])
    follows = np.diff(user, prepend=-1) == 0
    length = end - np.where(follows, np.roll(end, 1), 0)

    history = np.flatnonzero(sharing.shared > sharing.hashed)
    users = np.concatenate([user, history])
    last_users = np.concatenate([last_user, sharing.base[history]])
    lengths = np.concatenate([length, (sharing.shared - sharing.hashed)[history]])
    pairs, inverse = np.unique(users << 32 | last_users, return_inverse=True)
    merged = np.bincount(inverse, lengths, len(pairs)).astype(np.int64)
    return pairs >> 32, pairs & (2**32 - 1), merged


def _earlier_and_greater(values: Ints, weights: Ints) -> Ints:
    """For each item, the weight of the items before it that have a greater value.

    One stable partition per bit, highest first, keeps items with equal higher bits together and in
    order. Within such a group, an item with a 0 bit is less than every earlier item with a 1.
    """
    items = values << 32 | np.arange(len(values))
    totals = np.zeros(len(values), np.int64)
    for bit in reversed(range(32, 32 + int(values.max(initial=0)).bit_length())):
        ones = (items & (1 << bit)) != 0
        gained = weights * ones
        before = gained.cumsum() - gained
        opens_group = np.diff(items >> (bit + 1), prepend=-1) != 0
        totals += (before - np.maximum.accumulate(before * opens_group)) * ~ones
        order = np.concatenate([np.flatnonzero(~ones), np.flatnonzero(ones)])
        items, weights, totals = items[order], weights[order], totals[order]
    result = np.empty_like(totals)
    result[items & (2**32 - 1)] = totals
    return result
