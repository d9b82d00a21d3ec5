"""Tensors between ranks, over NCCL or gloo.

The groups are made directly, not through torch.distributed's global one, so that a process may
hold several engines, and a program that trains may hold one.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, Store
from torch.nn import functional

from warmturn.backends.torch.device import Device
from warmturn.backends.torch.parallel.layout import Rank

PATIENCE = timedelta(hours=1)
"""A peer may be compiling. One that has died or frozen is found by its heartbeat."""
_POLL = timedelta(milliseconds=500)


class Peers:
    """The ranks of this stage, and those before and after this one. A lone rank has none."""

    def __init__(self) -> None:
        self._stage: Any = None
        self._before: Any = None
        self._after: Any = None
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def connect(
        self,
        store: Store,
        host: str,
        rank: Rank,
        device: Device,
        check: Callable[[], None],
    ) -> None:
        """`host` is this rank's own address. `check` raises once waiting is of no use."""
        self._device, self._check = device, check

        def group(name: str, member: int, size: int) -> Any:
            return _group(PrefixStore(name, store), member, size, host, device)

        # Each is used at once, since NCCL takes its memory and meets its peers only then.
        if rank.shards > 1:
            self._stage = group(f"stage{rank.stage}", rank.shard, rank.shards)
            self.sum(device.zeros([1], torch.float32))
        if rank.stage:
            self._before = group(f"link{rank.stage}.{rank.shard}", 1, 2)
            self.receive(1, 1)
        if not rank.is_last:
            self._after = group(f"link{rank.stage + 1}.{rank.shard}", 0, 2)
            self.send(device.zeros([1, 1], torch.float32))

    def sum(self, share: Tensor) -> Tensor:
        options = distributed.AllreduceOptions()
        options.asyncOp = not self._device.gpu  # On the current stream, which a graph captures.
        self._wait(self._stage.allreduce([share := share.contiguous()], options))
        return share

    def join(self, share: Tensor, width: int) -> Tensor:
        """The columns of all the stage's ranks, side by side."""
        if self._stage is None:
            return share
        size = self._stage.size()
        widths = [width // size + (member < width % size) for member in range(size)]
        share = functional.pad(share, (0, widths[0] - share.shape[1])).contiguous()
        shares = [torch.empty_like(share) for _ in widths]
        self._wait(self._stage.allgather([shares], [share]))
        return torch.cat([each[:, :own] for each, own in zip(shares, widths, strict=True)], dim=1)

    def send(self, hidden: Tensor) -> None:
        """Does not wait for the next stage. A broadcast, since gloo cannot poll a send."""
        while self._sending and self._sending[0][0].is_completed():
            self._wait(self._sending.popleft()[0])
        self._sending.append((self._after.broadcast([hidden := hidden.contiguous()]), hidden))

    def receive(self, rows: int, width: int) -> Tensor:
        hidden = torch.empty(rows, width, dtype=torch.float32, device=self._device.place)
        self._wait(self._before.broadcast([hidden]))
        return hidden

    def abort(self) -> list[threading.Thread]:
        """Ends the NCCL kernels that wait for a lost rank. Returns the threads that do so."""
        groups = [g for g in (self._stage, self._before, self._after) if g is not None]
        threads = [
            threading.Thread(target=_abort, args=[group], daemon=True)
            for group in groups
            if self._device.gpu
        ]
        for thread in threads:
            thread.start()
        return threads

    def _wait(self, work: Any) -> None:
        """With NCCL it is the stream that waits, not this thread."""
        while not self._device.gpu and not work.is_completed():
            try:
                work.wait(_POLL)
            except RuntimeError:
                self._check()
        if work is not None:
            work.wait()


def _abort(group: Any) -> None:
    with suppress(RuntimeError):
        group.abort()


def _group(store: Store, member: int, size: int, host: str, device: Device) -> Any:
    groups: Any = distributed  # A build without CUDA has no NCCL.
    if device.gpu:
        if host.startswith("127."):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # Or else an error would end the engine's process before it could name the rank.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        options = groups.ProcessGroupNCCL.Options()
        options._timeout = PATIENCE
        return groups.ProcessGroupNCCL(store, member, size, options)
    options = groups.ProcessGroupGloo._Options()
    options._timeout, options._threads = PATIENCE, 1
    options._devices = [groups.ProcessGroupGloo.create_device(hostname=host)]
    return groups.ProcessGroupGloo(store, member, size, options)
