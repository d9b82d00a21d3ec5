"""Whatever a manifest holds, its reader gives a manifest or a clear refusal."""

import json
import random
from pathlib import Path

import pytest

from warmturn.cli.snapshot import show
from warmturn.snapshot.folder import Snapshot, check_files
from warmturn.snapshot.manifest import SnapshotError, checksum_line, decode, encode

FORMATS = Path(__file__).parents[1] / "formats"
SAMPLES = [FORMATS / "snapshot-1" / "manifest.json", FORMATS / "snapshot-process-1.json"]
ODD = [
    *(None, True, -1, 0, 2, 2**64, 10**400, 1.5, float("nan"), [], {}, [[]], {"a": 1}),
    *("", "..", "/etc", "a/../b", "a\0b", "\ud800", "x" * 5000, "process", "state"),
]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutated(rng, content):
    if rng.random() < 0.25:
        start = rng.randrange(len(content))
        middle = rng.choice([b"", rng.randbytes(3), b"[" * 5000, b"9" * 5000])
        return content[:start] + middle + content[start + rng.choice([0, 1, 40, 10**6]) :]
    values = json.loads(content)
    node, key = rng.choice(list(places(values)))
    old, action = node[key], rng.randrange(4)
    if action < 2:
        node[key] = rng.choice(ODD)
    else:
        del node[key]
        if action == 2 and isinstance(node, dict):
            node[str(rng.choice(ODD))] = old
    return json.dumps(values).encode()


@pytest.mark.parametrize("sample", SAMPLES, ids=["state", "process"])
def test_a_sample_is_written_as_it_is_read(sample):
    content = sample.read_bytes()
    assert json.loads(encode(decode(content, checksum_line(content), ""))) == json.loads(content)


@pytest.mark.parametrize("sample", SAMPLES, ids=["state", "process"])
def test_a_mutated_manifest_is_read_or_refused(sample, tmp_path):
    rng, original, accepted = random.Random(0), sample.read_bytes(), 0
    for _ in range(1000):
        content = mutated(rng, original)
        try:
            manifest = decode(content, checksum_line(content), "manifest.json")
        except SnapshotError as error:
            assert str(error).startswith("manifest.json is") and len(str(error)) < 500
            continue
        accepted += 1
        assert all(
            not Path(name).is_absolute() and ".." not in Path(name).parts for name in manifest.files
        )
        snapshot = Snapshot(tmp_path, manifest, "", False)
        show(snapshot, False, accepted % 2 == 0)
        if manifest.files:
            with pytest.raises(SnapshotError, match="missing"):
                check_files(snapshot, True)
    assert 50 < accepted < 700
