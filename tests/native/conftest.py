import pytest

from tests.native.support import Random


@pytest.fixture
def random():
    return Random()
