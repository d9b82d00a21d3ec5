import pytest


@pytest.fixture(autouse=True, scope="package")
def one_torch_thread():
    """Tiny models only lose time to a second thread."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
