import numpy as np
import pytest

from warmturn.workload.blocks import _occurrences


@pytest.mark.parametrize("count", [0, 1, 2, 255, 256, 1000])
def test_keys_that_differ_only_in_low_bits_are_told_apart(count):
    draw = np.random.default_rng(count)
    high = draw.choice(np.array([0, 2**40, 2**64 - 8], np.uint64), count)
    keys = high | draw.integers(0, 8, count, dtype=np.uint64)
    places = [[at for at in range(index + 1) if keys[at] == key] for index, key in enumerate(keys)]
    first, previous = _occurrences(keys)
    assert first.tolist() == [found[0] for found in places]
    assert previous.tolist() == [[-1, *found][-2] for found in places]
