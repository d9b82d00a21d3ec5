import pytest

from tests.support import Done
from warmturn.cli import main


@pytest.fixture
def generate(capsys, monkeypatch, tmp_path):
    """Runs `warmturn generate` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def generate(*flags):
        return Done(main(["generate", *map(str, flags)]), *capsys.readouterr())

    return generate


@pytest.fixture
def local(generate):
    """The same, on the tiny model."""
    from tests.tiny import tiny_model

    def local(*flags, model=None):
        return generate(model or tiny_model(), "--threads", 1, *flags)

    return local
