"""The products give float64's answer, whichever library takes them."""

import pytest
import torch

from dndfnet.forest.products import add_linear_


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12), (torch.bfloat16, 0.1)]
)
@pytest.mark.parametrize("samples", [0, 1, 7])
@torch.no_grad()
def test_a_product_is_added_in_slices_of_any_length(dtype, tolerance, samples):
    torch.manual_seed(0)
    left, right = torch.randn(samples, 4095).to(dtype).T, torch.randn(samples, 600).to(dtype).T
    total = torch.randn(4095, 600, dtype=torch.promote_types(dtype, torch.float32))
    expected = total.double() + left.double() @ right.double().T
    add_linear_(total, left, right)
    torch.testing.assert_close(total.double(), expected, rtol=0, atol=tolerance)
