"""What the tests share."""

import pytest


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each PyTorch device in turn. On ROCm, a GPU is called "cuda" too."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param
