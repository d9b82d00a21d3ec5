"""The prefix cache: every group's pool, and the questions that span them."""

from dataclasses import dataclass

from warmturn.core.index import Entry
from warmturn.core.limits import Limits
from warmturn.core.pool import Pool
from warmturn.core.tokens import TOKEN_BYTES, Chain, TokenSequence, token_ids


@dataclass(frozen=True, slots=True)
class Divergence:
    """Where a prompt parts from the closest cached sequence."""

    position: int
    before: list[int]  # The last tokens they share.
    cached: list[int]  # How the cached sequence goes on. Empty if it ends here.
    given: list[int]  # How the prompt goes on.


class Cache:
    def __init__(self, limits: Limits) -> None:
        self.enabled = limits.enable_prefix_caching
        self.block_size = limits.block_size
        self.pools = [
            Pool(kind, size, limits.block_size)
            for kind, size in zip(limits.groups, limits.num_blocks, strict=True)
        ]
        self.has_state = any(pool.recurrent for pool in self.pools)
        self.has_checkpoints = self.has_state or any(pool.window for pool in self.pools)
        self.main_pool = min(self.pools, key=lambda pool: (pool.recurrent, pool.window or 0))
        """The one whose blocks are counted as tokens: full attention, if the model has it."""

    def lookup(self, chain: Chain, limit: int) -> tuple[int, list[list[int]]]:
        """The last position up to `limit` that every group can resume from, and their tables."""
        while True:
            found = [pool.lookup(chain, limit) for pool in self.pools]
            limit = min(position for position, _ in found)
            if all(position == limit for position, _ in found):
                return limit, [table for _, table in found]

    def closest(self, chain: Chain, limit: int) -> tuple[int, Pool, Entry] | None:
        """How far any cached sequence agrees with the chain, whether or not it can be resumed."""
        for index in range(limit // self.block_size, -1, -1):
            found = []
            for pool in self.pools:
                shared, entry = pool.index.closest(chain.key(index), chain.piece(index, limit))
                if entry is not None:
                    found.append((index * self.block_size + shared, pool, entry))
            if found:
                return max(found, key=lambda match: (match[0], len(match[2].piece)))
        return None

    def resident(self, tokens: TokenSequence, root: bytes = b"") -> int:
        """How many of these tokens a request that continues them would not have to compute."""
        return self.lookup(Chain(tokens, root, self.block_size), len(tokens))[0]

    def divergence(
        self, tokens: TokenSequence, root: bytes = b"", context: int = 16
    ) -> Divergence | None:
        """With up to `context` tokens each side. None if the root has nothing to compare with."""
        chain = Chain(tokens, root, self.block_size)
        match = self.closest(chain, len(tokens))
        if match is None:
            return None
        position, pool, entry = match
        index, offset = divmod(position, self.block_size)
        cached = entry.piece[offset * TOKEN_BYTES :] if entry.parent == chain.key(index) else b""
        while len(cached) < context * TOKEN_BYTES and entry.key is not None:
            children = pool.index.children(entry.key)
            if not children:
                break
            entry = children[0]
            cached += entry.piece
        return Divergence(
            position,
            before=token_ids(tokens.piece(max(position - context, 0), position)),
            cached=token_ids(cached)[:context],
            given=token_ids(tokens.piece(position, position + context)),
        )

    def evict(self, tokens: TokenSequence, root: bytes = b"", keep: int = 0) -> int:
        """Frees a sequence from its end back to `keep`, or to where another needs it.

        Returns the tokens lost.
        """
        chain = Chain(tokens, root, self.block_size)
        before = self.lookup(chain, len(tokens))[0]
        end, rest = divmod(len(tokens), self.block_size)
        if rest == 0 and self._is_continued(chain.key(end)):
            return 0
        for index in range((len(tokens) - 1) // self.block_size, (keep - 1) // self.block_size, -1):
            parent, piece = chain.key(index), chain.piece(index, len(tokens))
            for pool in self.pools:
                while (
                    entry := pool.index.within(parent, piece)
                ) and entry.block not in pool.holders:
                    pool.forget(entry)
            if self._is_continued(parent):
                break
        return before - self.lookup(chain, len(tokens))[0]

    def _is_continued(self, key: bytes) -> bool:
        return any(pool.index.children(key) for pool in self.pools)

    def flush(self) -> None:
        """Forgets every block. Running requests keep theirs, and cache them when they end."""
        for pool in self.pools:
            for entry in list(pool.index):
                pool.forget(entry)
