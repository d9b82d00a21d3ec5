"""Parsers with one fault each. Prints what the harness finds in them."""

import json
import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.fuzz.harness import Plan, Target, fuzz
from warmturn.errors import InputError


def sound(_):
    raise InputError("This is no fault.")


def spins(_):
    while True:
        with suppress(Exception):
            sum(range(1000))


CASES = {  # Each is under the usual caps, but for the one that it is to blow.
    "sound": (sound, {}),
    "raises": (lambda data: {}[data], {}),
    "spins": (spins, {"cpu_s": 0.05}),
    "waits": (lambda _: time.sleep(600), {"wall_s": 0.05}),
    "grows": (lambda _: b"x" * (32 << 20), {"memory_mb": 16}),
    "claims": (lambda _: bytes(4 << 30), {}),
    "logs": (lambda _: logging.getLogger("warmturn").error("fault", exc_info=KeyError()), {}),
    "dies": (lambda _: os._exit(9), {}),
}

if __name__ == "__main__":
    found = {}
    for name, (read, caps) in CASES.items():
        plan = Plan(folder=Path(sys.argv[1]), inputs=1, **caps)
        result = fuzz(name, lambda *_, read=read: Target(lambda _: b"input", read), plan)
        found[name] = [place.partition(":")[0] for place in result.faults]
    print(json.dumps(found))
