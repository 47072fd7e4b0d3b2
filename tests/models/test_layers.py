"""GoogLeNet's faster layers, against torch's own in float64."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import functional

from dndfnet.forest.kernels.choice import objection_after_a_trial
from dndfnet.launch.settings import run_config
from dndfnet.models.convolution import Convolution
from dndfnet.models.googlenet import Inception
from dndfnet.models.network import Network
from dndfnet.models.response_norm.layer import LocalResponseNorm, triton_and_plain
from dndfnet.planning.measuring import moved_bytes
from tests.helpers import INTERPRETED, ON_A_GPU

LAYOUTS = [torch.channels_last, torch.contiguous_format]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def torchs_response_norm(maps):
    return functional.local_response_norm(maps, 5, alpha=1e-4, beta=0.75)


def assert_same(ours, theirs, maps, ours_have=(), theirs_have=(), tolerance=1e-5):
    """In the output, and in the gradients of the maps and of the parameters that each has."""
    maps, wide = maps.requires_grad_(), maps.detach().double().requires_grad_()
    output, expected = ours(maps), theirs(wide)
    slope = torch.randn_like(output)
    found = [output, *torch.autograd.grad(output, [maps, *ours_have], slope)]
    wanted = [expected, *torch.autograd.grad(expected, [wide, *theirs_have], slope.double())]
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).abs().max() <= tolerance * other.abs().max()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 1, 3, 2), (3, 4, 19, 7), (3, 192, 25, 25)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_response_norm_equals_torchs(shape, layout, dtype):
    maps = (300 * torch.randn(shape)).to(dtype, memory_format=layout)
    tolerance = max(1e-5, torch.finfo(dtype).eps)
    assert_same(LocalResponseNorm(shape[1]), torchs_response_norm, maps, tolerance=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, marks=INTERPRETED),
        pytest.param("cuda", torch.float32, marks=ON_A_GPU),
        pytest.param("cuda", torch.bfloat16, marks=ON_A_GPU),
    ],
)
def test_the_triton_response_norm_passes_its_check_only_if_right(
    device, dtype, layout, monkeypatch
):
    def objection():
        trial = partial(triton_and_plain, torch.device(device), dtype, (7, 15, 11), layout)
        return objection_after_a_trial(torch.device(device), (9, 0), trial)

    assert objection() is None
    monkeypatch.setattr("dndfnet.models.response_norm.gpu.gradient", lambda _, slope: slope)
    assert "wrong norm's gradient" in objection()


def test_response_norm_has_a_second_derivative():
    def slope_of(norm):
        return lambda x: torch.autograd.grad(norm(x).square().sum(), x, create_graph=True)[0]

    maps = 300 * torch.randn(2, 6, 2, 2)
    assert_same(slope_of(LocalResponseNorm(6)), slope_of(torchs_response_norm), maps)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [1, 3, 5])
@pytest.mark.parametrize("pixels", [(1, 1), (2, 2), (4, 3), (20, 20)])
def test_a_narrow_convolution_equals_torchs(pixels, size, layout):
    layer = Convolution(3, 5, size, padding=size // 2).to(memory_format=layout)
    plain = torch.nn.Conv2d(3, 5, size, padding=size // 2).double()
    plain.load_state_dict(layer.state_dict())
    maps = torch.randn(4, 3, *pixels).to(memory_format=layout)
    assert_same(layer, plain, maps, layer.parameters(), plain.parameters())


def test_an_inception_equals_its_branches_one_by_one():
    inception = Inception(7, (2, 3, 4, 5, 6, 1), batch_norm=False)
    apart = copy.deepcopy(inception).double()

    def one_by_one(maps):
        return torch.cat([branch(maps) for branch in apart.branches], dim=1)

    maps = torch.randn(2, 7, 5, 5)
    assert_same(inception, one_by_one, maps, inception.parameters(), apart.parameters())


def test_the_backbone_moves_at_most_65_megabytes_an_image():
    network = Network(run_config(["experiment=paper"]), 10, head_device="meta")

    def features(samples):
        return network.raw_features(torch.zeros(samples, 100, 100, 3, dtype=torch.uint8))

    def norms_alone(samples):
        maps = [torch.zeros(samples, 25, 25, c).permute(0, 3, 1, 2) for c in (64, 192)]
        return [LocalResponseNorm(each.shape[1])(each.requires_grad_()) for each in maps]

    moved = moved_bytes(features)
    assert 30e6 < moved <= 65e6
    assert moved_bytes(norms_alone) < 0.1 * moved
