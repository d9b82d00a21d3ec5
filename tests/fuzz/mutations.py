"""Small changes to valid samples, so that an input gets past a parser's first check."""

import gzip
import re
from random import Random

import msgspec
from msgspec import Raw

LARGE = 100_000  # Bytes, at which work that grows with their square blows the cap on time.

NUMBERS = [0, 1, 2, -1, -2, 3, 17, 255, 4097, 2**24, 2**31 - 1, 2**31, 2**32, 2**63, 2**64 - 1]
NUMBERS += [-(2**63), 0.5, -0.0, 5e-324, 1e-40, 1e39, 1.7e308]
TEXTS = ["", " ", "a b c", "\0", "\n", "\\", '"', "..", "/a", "a/../b", "%s{0}", "{{", "(", "#"]
TEXTS += ["é😀", "İ", "\u2028", "0", "-1", "²", "nan", "{}", "<|im_end|>"]
TEXTS += ["x" * 300, "9" * 5000, "1 " * 10_000]
PLAIN = [*NUMBERS, *TEXTS, None, True, False, [], {}, [None], [[]], [{}], [""], [-1], {"": {}}]
SPELLED = [b"NaN", b"nan", b"-Infinity", b"inf", b"1e999", b'"\\ud800"', b'"\\udc80x"', b'"\xff"']
SPELLED += [b"-" + b"9" * 30, b"9" * 400, b"9" * 4300, b"9" * 5000, b"0x" + b"f" * 5000]

_TOKEN = re.compile(rb'"(?:[^"\\\n]|\\.){0,200}"|[\w.+-]+|<[^<>]{1,20}>|[^\w ]')
_EDGES = [0, 1, 2, 9, 127, 255, 2**16, 2**26, 2**30, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


def literal(rng: Random) -> bytes:
    """A troublesome value, as JSON or TOML might spell it."""
    kind = rng.random()
    if kind < 0.08:  # Near 1,000, one function can still recurse where the next cannot.
        depth = rng.choice([30, 58, 62, 400, rng.randrange(950, 1000), 20_000])
        opener, closer = rng.choice([(b"[", b"]"), (b'{"a":', b"}")])
        return opener * depth + b"1" + closer * depth
    return rng.choice(SPELLED) if kind < 0.3 else msgspec.json.encode(rng.choice(PLAIN))


def tree(rng: Random, sample, names=(), odd=lambda rng: Raw(literal(rng))):
    """A copy with values replaced, moved, removed, repeated or added under one of `names`."""
    root = [_copy(sample)]
    places = list(_places(root))
    if rng.random() < 0.03:  # Numbers that are each within range may add up to one that is not.
        number = rng.choice([odd(rng), *NUMBERS])
        for holder, key in places:
            holder[key] = number if type(holder[key]) is int else holder[key]
        return root[0]
    edits = [(*rng.choice(places), rng.random()) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
    values = [_copy(holder[key]) for holder, key in rng.choices(places, k=len(edits))]
    for (holder, key, kind), other in zip(edits, values, strict=True):
        if key not in (holder if isinstance(holder, dict) else range(len(holder))):
            continue
        value = holder[key]
        if kind < 0.1 and holder is not root:
            del holder[key]
        elif kind < 0.2:
            holder[key] = other
        elif kind < 0.3 and isinstance(value, list | str) and value:
            most = 1 + LARGE // len(msgspec.msgpack.encode(value))
            times = rng.choice([2, 2, 3, 1 + most // 100, 1 + most // 100, most])
            holder[key] = _copy(value * times)
        elif kind < 0.4 and isinstance(holder, dict):
            holder[rng.choice([*names, *TEXTS[:4]])] = rng.choice([other, odd(rng)])
        elif kind < 0.7 and type(value) in (int, float, str):
            holder[key] = rng.choice(TEXTS if isinstance(value, str) else NUMBERS)
        else:
            holder[key] = odd(rng)
    return root[0]


def _copy(value):
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return list(map(_copy, value)) if isinstance(value, list | tuple) else value


def _places(holder):
    """Only the start of a long list, or its items would take all the changes."""
    for key in holder if isinstance(holder, dict) else range(min(len(holder), 8)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def text(rng: Random, sample: bytes, words=()) -> bytes:
    """With tokens replaced, removed or repeated, or one of `words` put in."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (spans := [found.span() for found in _TOKEN.finditer(sample, 0, 8000)]):
            break
        first, kind = rng.randrange(len(spans)), rng.random()
        start, end = spans[first]
        if kind < 0.12:
            end = spans[min(first + rng.choice([0, 1, 1, 2, 3, 8, 30]), len(spans) - 1)][1]
            new = sample[start:end] * rng.choice([2, 2, 3, 70, 70, LARGE // (end - start)])
        elif kind < 0.25:
            new = b""
        elif kind < 0.5 and words:
            new = rng.choice(words) + rng.choice([b"", sample[start:end]])
        else:
            new = literal(rng)
        sample = sample[:start] + new + sample[end:]
    return sample


def binary(rng: Random, sample: bytes, within: int | None = None) -> bytes:
    """Cut short, or with bytes or little-endian numbers changed in its first `within` bytes."""
    data = bytearray(sample)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, kind = rng.randrange(min(len(data), within or len(data)) + 1), rng.random()
        if kind < 0.1:
            del data[at : rng.choice([at + 1, at + 8, None])]
        elif kind < 0.5:
            data[at : at + 1] = rng.randbytes(1)
        else:
            width = rng.choice([1, 4, 8])
            data[at : at + width] = rng.choice(_EDGES).to_bytes(8, "little")[:width]
    return bytes(data)


def json(rng: Random, sample, names=()) -> bytes:
    if rng.random() < 0.85:
        return msgspec.json.encode(tree(rng, sample, names))
    return rng.choice([text, binary])(rng, msgspec.json.encode(sample))


def json_lines(rng: Random, rows, names=()) -> bytes:
    rows = tree(rng, rows, names)
    return msgspec.json.Encoder().encode_lines(rows if isinstance(rows, list) else [rows])


def saved(rng: Random, data: bytes) -> bytes:
    """At times in another encoding, compressed, or damaged."""
    if rng.random() < 0.1:
        encoding = rng.choice(["utf-16", "utf-16-be", "utf-32", "utf-8-sig", "cp1252"])
        data = data.decode(errors="replace").encode(encoding, "replace")
    if rng.random() < 0.1:
        bomb = rng.choice([b"x", b" ", b"\0"]) * (20 << 20) if rng.random() < 0.02 else b""
        data = gzip.compress(data + bomb, 1, mtime=0)
    return binary(rng, data) if rng.random() < 0.1 else data
