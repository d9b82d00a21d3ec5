"""Feeds a parser damaged inputs, in a process of its own, under caps on time and memory."""

import faulthandler
import logging
import multiprocessing
import os
import random
import re
import resource
import signal
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from warmturn.errors import InputError
from warmturn.kv.secret import SECRET_VARIABLE

RESERVED_MB = 1024
"""Beyond the cap, and only reserved: each thread that compiles a grammar has a stack of 256 MiB."""


class Target(NamedTuple):
    """`read` returns, or refuses the input with an `InputError`. All else is a fault."""

    make: Callable[[random.Random], bytes]
    read: Callable[[bytes], object]


Setup = Callable[[Path, ExitStack], Target]  # From a scratch folder.


@dataclass(frozen=True, kw_only=True)
class Plan:
    folder: Path  # For the input of each fault.
    seed: int = 0
    inputs: int = 10**9
    seconds: float = 60  # Of CPU time for the whole target.
    replay: bytes | None = None  # The one input to run.
    cpu_s: float = 2  # These three are for each input. Only CPU time is the same under load.
    wall_s: float = 60
    memory_mb: int = 512  # Beyond what the target holds once it is set up.


@dataclass
class Result:
    counts: Counter[str] = field(default_factory=Counter)  # Read, refused and faulty.
    faults: dict[str, str] = field(default_factory=dict)  # The first of each kind, by its place.


class OverTime(BaseException):
    """No `except Exception` in a parser can swallow it."""


def fuzz(name: str, setup: Setup, plan: Plan) -> Result:
    """Input number n depends only on the name, the seed and n."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    plan.folder.mkdir(parents=True, exist_ok=True)
    current = plan.folder / f"{name}-{plan.seed}-last"
    with tempfile.TemporaryDirectory() as scratch:
        child = context.Process(
            target=lambda: sender.send(_run(name, setup, plan, Path(scratch), current))
        )
        child.start()
        sender.close()
        try:
            result = receiver.recv()
        except EOFError:
            child.join()
            cause = f"The process ended with code {child.exitcode}. Its input is {current}."
            return Result(Counter(faulty=1), {"crash": cause})
        child.join()
    current.unlink(missing_ok=True)
    return result


def _run(name: str, setup: Setup, plan: Plan, scratch: Path, current: Path) -> Result:
    os.environ |= {"XDG_CACHE_HOME": str(scratch), "HF_HUB_OFFLINE": "1", SECRET_VARIABLE: "fuzz"}
    logging.root.handlers = [logged := _Tracebacks()]
    result = Result()
    with ExitStack() as stack:
        target = setup(scratch, stack)
        _limit_memory(plan.memory_mb + RESERVED_MB)
        allowed_mb = _peak_mb() + plan.memory_mb
        deadline = time.process_time() + plan.seconds
        for number in range(plan.inputs if plan.replay is None else 1):
            rng = random.Random(f"{name} {plan.seed} {number}")
            data = target.make(rng) if plan.replay is None else plan.replay
            current.write_bytes(data)
            error = _attempt(target, data, plan)
            if _peak_mb() > allowed_mb:
                allowed_mb, error = _peak_mb(), MemoryError(f"over {plan.memory_mb} MiB")
            error, logged.error = logged.error or error, None
            if error is None or isinstance(error, InputError):
                result.counts["read" if error is None else "refused"] += 1
            else:
                result.counts["faulty"] += 1
                if (place := _place(error)) not in result.faults:
                    kept = current.replace(plan.folder / f"{name}-{plan.seed}-{number}")
                    lines = traceback.format_exception(error, limit=-6, chain=False)
                    result.faults[place] = "".join(line[:400] for line in lines) + f"Input: {kept}"
            if time.process_time() > deadline:
                break
    return result


def _attempt(target: Target, data: bytes, plan: Plan) -> BaseException | None:
    cpu_end, wall_end = time.process_time() + plan.cpu_s, time.monotonic() + plan.wall_s

    def check(*_):
        if time.process_time() > cpu_end or time.monotonic() > wall_end:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise OverTime(f"over {plan.cpu_s} s of CPU time, or {plan.wall_s} s in all")

    signal.signal(signal.SIGALRM, check)
    faulthandler.dump_traceback_later(plan.wall_s + 60, exit=True)  # C code takes no signal.
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            target.read(data)
            check()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.cancel_dump_traceback_later()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        return error
    return None


def _peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def _limit_memory(megabytes: int) -> None:
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (held + (megabytes << 20), hard))


def _place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "/warmturn/" in frame.filename]
    if not own:  # A check of the target's own, which says what failed.
        return f"{type(error).__name__}: {error!s:.60}"
    return f"{type(error).__name__} in {own[-1].name} of {Path(own[-1].filename).name}"


class _Tracebacks(logging.Handler):
    """A traceback in the log is a fault, whichever thread it came from."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self.error = record.exc_info[1]
