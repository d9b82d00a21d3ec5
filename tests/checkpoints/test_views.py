"""Views of a tensor give what numpy's give, however their rows are read."""

import numpy as np
import pytest

from warmturn.checkpoints.composite import Joined, ReorderedColumns, Stacked
from warmturn.checkpoints.tensor import ArrayTensor, Codes, Computed, Quantization, StoredTensor

ORDER = np.random.default_rng(0).permutation(600)
RUNS = np.array([2, 0, 1])


class Quantized(StoredTensor):
    def __init__(self, seed, format="q4_min"):
        rng = np.random.default_rng(seed)
        self.name, self.shape, self.quantization = "x", (600, 96), Quantization(format)
        scales, minimums = rng.normal(size=(2, 600, 3)).astype(np.float32)
        self.codes = Codes(rng.integers(16, size=self.shape, dtype=np.uint8), scales, minimums)

    def read_codes(self, start, stop):
        return self.codes.take(np.arange(start, stop))

    def read(self, start, stop):
        return self.quantization.decode(self.read_codes(start, stop))


A, B = Quantized(0), Quantized(1)
a, b = A.floats(), B.floats()
IN_TURNS = np.stack([a, b], axis=1).reshape(-1, 96)
KEEP_CODES = {
    "slice": (A.rows(slice(5, 400)), a[5:400]),
    "step": (A.rows(slice(1, None, 2)), a[1::2]),
    "shuffle": (A.rows(ORDER).rows(slice(300)), a[ORDER[:300]]),
    "twice transposed": (A.transposed().transposed(), a),
    "joined": (Joined("x", [A, B]), np.vstack([a, b])),
    "across a join": (Joined("x", [A, B]).rows(ORDER + 300), np.vstack([a, b])[ORDER + 300]),
    "in turns": (Joined("x", [A, B], interleaved=True), IN_TURNS),
    "one part": (Joined("x", [Quantized(2, "q5_min"), B]).rows(slice(600, None)), b),
    "expert": (Stacked("x", 2, [A, B].__getitem__).transposed().select(1).transposed(), b),
    "columns": (ReorderedColumns(A, RUNS, 32), a.reshape(-1, 3, 32)[:, RUNS].reshape(a.shape)),
}
SIXTHS = np.arange(6)[::-1]
LOSE_CODES = {
    "transposed": (A.transposed(), a.T),
    "mapped": (A.mapped(np.negative), -a),
    "reshaped": (A.reshaped(100, 6, 96), a.reshape(100, 6, 96)),
    "stack transposed": (Stacked("x", 2, [A, B].__getitem__).transposed(), np.stack([a.T, b.T])),
    "array": (ArrayTensor("x", np.stack([a, b])).select(1), b),
    "mixed": (Joined("x", [A, ArrayTensor("y", b)]), np.vstack([a, b])),
    "columns": (ReorderedColumns(A, SIXTHS, 16), a.reshape(-1, 6, 16)[:, ::-1].reshape(a.shape)),
}


def in_chunks(read, rows):
    return np.concatenate([read(start, min(start + 37, rows)) for start in range(0, rows, 37)])


@pytest.mark.parametrize("view", KEEP_CODES)
def test_a_view_of_whole_groups_keeps_its_codes(view):
    tensor, expected = KEEP_CODES[view]
    decoded = in_chunks(
        lambda *rows: tensor.quantization.decode(tensor.read_codes(*rows)), len(expected)
    )

    assert tensor.shape == expected.shape
    np.testing.assert_array_equal(in_chunks(tensor.read, len(expected)), expected)
    np.testing.assert_array_equal(decoded, expected)


@pytest.mark.parametrize("view", LOSE_CODES)
def test_any_other_view_reads_as_values(view):
    tensor, expected = LOSE_CODES[view]
    assert tensor.shape == expected.shape and tensor.quantization is None
    np.testing.assert_array_equal(in_chunks(tensor.read, len(expected)), expected)


def test_a_computed_tensor_is_made_once_and_then_let_go():
    made = []
    tensor = Computed("x", a.shape, lambda: made.append(1) or a)
    in_chunks(tensor.read, len(a))
    assert len(made) == 1
    tensor.read(0, 1)
    assert len(made) == 2
