import pytest

from tests.server.conftest import serve  # noqa: F401
from warmturn.kv.secret import SECRET_VARIABLE


@pytest.fixture(autouse=True)
def own_secret(monkeypatch, tmp_path):
    monkeypatch.setenv(SECRET_VARIABLE, "one secret")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
