"""Where each layer's state lies within the blocks of its group."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from warmturn.backends.native.layout import PANEL, Argument, Format, count_chunks
from warmturn.backends.native.memory import Arena, round_up
from warmturn.backends.portable import Bytes
from warmturn.core.state import BLOCK_SIZE, Recurrent, SlidingWindow, StateKind
from warmturn.models.ops import KVLayer, State


@dataclass(eq=False)
class Group:
    """The blocks of one kind of state. A block holds all the group's layers, side by side, so
    memory is touched only as far as blocks are used."""

    index: int
    kind: StateKind
    used_bytes: int = 0
    arena: Arena = field(default_factory=lambda: Arena("the KV cache"))

    @property
    def window(self) -> int:
        """As csrc/plan.h wants it."""
        if isinstance(self.kind, SlidingWindow):
            return self.kind.window
        return -1 if isinstance(self.kind, Recurrent) else 0

    @property
    def block_bytes(self) -> int:
        # An odd multiple of a typical head keeps one head's blocks in different cache sets.
        unit = 16384 if self.used_bytes > 1 << 20 else 128
        return (round_up(self.used_bytes, unit) // unit | 1) * unit

    def take(self, size: int) -> int:
        """Makes room in every block, and returns its offset."""
        offset = self.used_bytes
        self.used_bytes += round_up(size, 128)
        return offset

    def reserve(self, blocks: int) -> None:
        self.arena.take(blocks * self.block_bytes)
        self.arena.reserve()

    def copy_block(self, source: int, target: int) -> None:
        blocks = self.arena.bytes.reshape(-1, self.block_bytes)
        blocks[target] = blocks[source]


@dataclass(frozen=True)
class Room(Argument):
    """One layer's place in each block of a group."""

    group: Group
    offset: int

    @property
    def address(self) -> int:
        return int(self.group.arena.bytes.ctypes.data) + self.offset

    def resolve(self) -> tuple[object, ...]:
        return (self.address, self.group.block_bytes, self.group.index)


@dataclass(frozen=True)
class Cache(Argument):
    """One layer's keys and values."""

    room: Room
    format: Format
    layer: KVLayer

    def resolve(self) -> tuple[object, ...]:
        group, shape = self.room.group, (self.layer.heads, self.layer.head_dim)
        return (
            self.room.address,
            group.block_bytes,
            self.format,
            *shape,
            group.index,
            group.window,
        )


class States:
    def __init__(self, kinds: Sequence[StateKind], format: Format) -> None:
        self.groups = {kind: Group(index, kind) for index, kind in enumerate(kinds)}
        self.format = format
        self._rooms: dict[State, Room] = {}

    def room(self, state: State, size: int) -> Room:
        if state not in self._rooms:
            group = self.groups[state.kind]
            self._rooms[state] = Room(group, group.take(size))
        return self._rooms[state]

    def memory(self, state: State, block: int) -> Bytes:
        """A block, from the state's room on."""
        group, offset = self._rooms[state].group, self._rooms[state].offset
        return group.arena.bytes.reshape(-1, group.block_bytes)[block, offset:]

    def cache(self, layer: KVLayer) -> Cache:
        squares = 2 * layer.heads * count_chunks(layer.head_dim) * (BLOCK_SIZE // PANEL)
        return Cache(self.room(layer, squares * self.format.chunk_bytes), self.format, layer)
