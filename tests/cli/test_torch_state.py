"""A call from Python works whatever its caller has set in torch, and changes none of that."""

import pytest
import torch

import dndfnet
from tests.helpers import ON_VECTORS, write_vectors
from tests.processes import Job

backends = torch.backends
CHOICES = {
    "nothing": lambda: None,
    "newer, for products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, for convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "newer, for all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "older, for products": lambda: torch.set_float32_matmul_precision("medium"),
    "older, for convolutions": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "determinism": lambda: torch.use_deterministic_algorithms(True, warn_only=True),
}


def or_its_error(read):
    try:
        return read()
    except RuntimeError:
        return "raises"


def switches():
    newer = [backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    newer += [backends.mkldnn.matmul, backends.mkldnn.conv]
    others = [
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
        lambda: backends.cudnn.benchmark,
        torch.are_deterministic_algorithms_enabled,
        torch.is_deterministic_algorithms_warn_only_enabled,
        lambda: torch.get_rng_state().tolist(),
    ]
    return [each.fp32_precision for each in newer] + [*map(or_its_error, others)]


def around_a_call(choice, overrides):
    CHOICES[choice]()
    before = switches()
    dndfnet.train(*overrides)
    return before, switches()


@pytest.mark.parametrize("choice", CHOICES)
def test_torch_is_left_as_it_was_found(choice, tmp_path):
    own = ["experiment=probe", *ON_VECTORS, write_vectors(tmp_path / "v.npz"), "head=softmax"]
    own += ["train.max_steps=1", f"run_dir={tmp_path}/run"]
    ((before, after),) = Job(1, around_a_call, choice, own).results()
    assert before == after
