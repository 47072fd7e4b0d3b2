import pytest

from tests.helpers import COMPILED_PATHS, INTERPRETED


@pytest.fixture(params=[*COMPILED_PATHS, pytest.param("triton-interpreted", marks=INTERPRETED)])
def path(request, monkeypatch):
    if request.param.startswith("triton"):
        from dndfnet.forest.kernels import gpu

        # Past the start-up check, whose fallback would hide a fault.
        monkeypatch.setattr("dndfnet.forest.splits.kernels_for", lambda *_, **__: gpu)
    return request.param


@pytest.fixture
def kernel(path):
    return "torch" if path.startswith("torch") else "auto"


@pytest.fixture
def device(path):
    return "cuda" if path.endswith("on-a-gpu") else "cpu"
