"""A short run of every target, and proof that the harness sees each kind of fault."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The memory cap needs Linux.")


def run(*arguments):
    """In a new process, since the harness forks and this one has threads."""
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_target_reads_some_inputs_and_refuses_the_rest(tmp_path):
    done = run("tests.fuzz", "--inputs", 50, "--cpu-s", 20, "--folder", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in done.stdout.strip().split("\n"):
        assert re.fullmatch(r"\w+: [1-9]\d* read, [1-9]\d* refused, 0 faulty", line)


def test_each_planted_fault_is_found_and_its_input_kept(tmp_path):
    found = json.loads(run("tests.fuzz.planted", tmp_path).stdout)
    assert found == {
        "sound": [],
        "raises": ["KeyError"],
        "spins": ["OverTime"],
        "waits": ["OverTime"],
        "grows": ["MemoryError"],
        "claims": ["MemoryError"],
        "logs": ["KeyError"],
        "dies": ["crash"],
    }
    kept = {path.name.partition("-")[0]: path.read_bytes() for path in tmp_path.iterdir()}
    assert kept == dict.fromkeys(found.keys() - {"sound"}, b"input")
