"""Every path against the float64 reference."""

import numpy as np
import pytest
import torch

from dndfnet import Forest
from dndfnet.evaluation.tree_use import TreeUse
from dndfnet.forest import reference
from dndfnet.forest.fitting import fit_tree
from dndfnet.forest.kernels.threads import for_each
from dndfnet.forest.sharding import shard_by_class
from tests.helpers import COMPILED_PATHS, INTERPRETED

# Triton's interpreter is too slow for many samples, or for every depth.
NOT_INTERPRETED = pytest.mark.parametrize("path", COMPILED_PATHS, indirect=True)


def random_case(depth, samples=6, classes=5, seed=0, device="cpu", **options):
    torch.manual_seed(seed)
    forest = Forest(11, classes, 1, depth, 7, **options)
    tree = forest.trees[0]
    tree.leaves.copy_(torch.randn_like(tree.leaves).mul(2).softmax(0))
    torch.nn.init.normal_(tree.splits.bias)
    features = torch.randn(samples, 11).to(device).requires_grad_()
    return forest.to(device), features, torch.randint(classes, (samples,)).to(device)


def float64_logits(forest, features):
    """f from the stored weights, by indexing, and the leaf tensors it was computed from."""
    splits = forest.trees[0].splits
    x, w, b = (
        t.detach().cpu().double().requires_grad_() for t in (features, splits.weight, splits.bias)
    )
    if splits.mask is None:
        chosen = splits.columns.cpu().expand(len(w), -1)
    else:
        bits = np.unpackbits(splits.mask.cpu().numpy(), axis=1, bitorder="little")
        chosen = torch.from_numpy(bits.nonzero()[1]).view(w.shape)
    return (x[:, chosen] * w).sum(2) + b, (x, w, b)


def assert_close(actual, expected, atol=2e-6):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-4, atol=atol)


@NOT_INTERPRETED
@pytest.mark.parametrize("inputs_per", ["node", "tree"])
@pytest.mark.parametrize("depth", range(1, 16))
def test_loss_gradients_prediction_and_leaf_update(depth, inputs_per, kernel, device):
    assert_equals_the_reference(
        *random_case(depth, device=device, inputs_per=inputs_per, kernel=kernel, floor=0)
    )


@INTERPRETED
@pytest.mark.parametrize("path", ["triton-interpreted"], indirect=True)
@pytest.mark.parametrize("depth", [1, 2, 5, 9, 15])
def test_the_same_under_tritons_interpreter(path, depth):
    inputs_per = "node" if depth < 15 else "tree"
    assert_equals_the_reference(*random_case(depth, 3, 2, inputs_per=inputs_per, floor=0))


@pytest.mark.parametrize("depth", [1, 4, 9])
def test_trained_leaves_get_the_gradient_of_the_reference(depth, kernel, device):
    fitted, features, labels = random_case(depth, device=device)
    forest = Forest(11, 5, 1, depth, 7, kernel=kernel, leaf_schedule="gradient").to(device)
    forest.load_state_dict(fitted.state_dict())
    torch.testing.assert_close(forest(features), fitted(features))
    f, sources = float64_logits(forest, features)
    theta = forest.trees[0].leaf_logits.detach().cpu().double().requires_grad_()
    (3 * reference.loss(f, theta.softmax(0).T, labels.cpu()).mean()).backward()

    (3 * forest(features, labels)).backward()
    for ours, theirs in zip(
        (features, *forest.parameters()), (*sources[:1], theta, *sources[1:]), strict=True
    ):
        assert_close(ours.grad, theirs.grad)
    assert theta.grad.abs().max() > 1e-3


def assert_equals_the_reference(forest, features, labels):
    f, sources = float64_logits(forest, features)
    pi, y = forest.leaf_distributions(0).cpu(), labels.cpu()
    f.backward(reference.split_gradient(f.detach(), pi, y) / len(y))
    f = f.detach()

    loss = forest(features, labels)
    loss.backward()
    assert_close(loss, reference.loss(f, pi, y).mean())
    for ours, theirs in zip((features, *forest.parameters()), sources, strict=True):
        assert_close(ours.grad, theirs.grad)

    for grad_mode in (torch.enable_grad, torch.no_grad):
        with grad_mode():
            assert_close(forest.routing(features, 0), reference.routing(f), atol=1e-17)
            assert_close(forest(features), reference.prediction(f, pi).log())

    counts = forest.trees[0].running_counts = torch.zeros_like(forest.trees[0].leaves)
    forest(features, labels)
    xi = reference.responsibilities(f, pi, y)
    assert_close(counts, torch.zeros_like(pi.T, dtype=xi.dtype).index_add(0, y, xi), atol=1e-17)

    forest.fit_leaves(features, labels, iterations=1, reset=False)
    reached = xi.sum(0) > 1e-12
    assert reached.float().mean() > 0.8
    assert_close(
        forest.leaf_distributions(0).cpu()[reached], reference.leaf_update(f, pi, y)[reached]
    )


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_reference_gradient_is_the_derivative_of_its_loss(depth):
    forest, features, y = random_case(depth)
    f, pi = float64_logits(forest, features)[0], forest.leaf_distributions(0)
    (derivative,) = torch.autograd.grad(reference.loss(f, pi, y).sum(), f)
    torch.testing.assert_close(reference.split_gradient(f, pi, y), derivative)


@pytest.mark.parametrize("inputs_per", ["node", "tree"])
def test_gradient_agrees_with_finite_differences(inputs_per):
    forest, features, labels = random_case(3, inputs_per=inputs_per)
    forest.double()
    inputs = (features.detach().double().requires_grad_(), *forest.parameters())
    assert torch.autograd.gradcheck(lambda x, *_: 3 * forest(x, labels), inputs)
    assert torch.autograd.gradcheck(lambda x, *_: forest(x), inputs)


def test_worked_case(kernel, device):
    forest = Forest(1, 2, trees=1, depth=1, kernel=kernel).to(device)
    torch.nn.init.ones_(forest.trees[0].splits.weight)
    features = torch.tensor([[0.8], [0.3]], device=device).logit()
    forest.fit_leaves(features, torch.tensor([0, 1], device=device), iterations=1)
    expected = torch.tensor([[8 / 11, 3 / 11], [2 / 9, 7 / 9]], dtype=torch.float64)
    assert_close(forest.leaf_distributions(0), expected, atol=1e-5)


@pytest.mark.parametrize("cached_samples", [0, 7])
def test_routing_again_gives_the_leaves_that_caching_gives(cached_samples):
    forest, features, labels = random_case(5, samples=30)
    forest.fit_leaves(features, labels)
    expected = forest.leaf_distributions(0)
    shard = shard_by_class(features.detach(), labels, 5, None)
    fit_tree(forest.trees[0], shard, 20, reset=True, cache_bytes=cached_samples * 32 * 4)
    torch.testing.assert_close(forest.leaf_distributions(0), expected)


@pytest.mark.parametrize("floor", [0, 1e-5])
def test_saturated_logits_stay_finite_and_never_denormal(path, kernel, device, floor):
    depth = 5 if path == "triton-interpreted" else 15
    forest, features, labels = random_case(depth, device=device, kernel=kernel, floor=floor)
    splits = forest.trees[0].splits
    with torch.no_grad():
        splits.weight.zero_()
        splits.bias.copy_(100 * splits.bias.sign())
    forest.fit_leaves(features[:1], labels[:1])
    loss = forest(features, labels)
    loss.backward()
    with torch.no_grad():
        mu = forest.routing(features, 0)
    for tensor in (loss, features.grad, splits.bias.grad, forest(features), mu):
        assert tensor.isfinite().all()
        assert (tensor[tensor != 0].abs() >= torch.finfo(torch.float32).tiny).all()
    assert_close(forest.leaf_distributions(0).sum(1), torch.ones(2**depth, dtype=torch.float64))


def test_an_unlikely_turn_keeps_its_relative_precision(kernel, device):
    forest = Forest(1, 2, trees=1, depth=1, kernel=kernel).to(device)
    torch.nn.init.ones_(forest.trees[0].splits.weight)
    f = torch.linspace(-40, 40, 199)[:, None]
    with torch.no_grad():
        mu = forest.routing(f.to(device), 0)
    torch.testing.assert_close(mu.cpu().double(), reference.routing(f), rtol=1e-5, atol=0)


def test_a_nan_reaches_the_loss(kernel, device):
    forest, features, labels = random_case(6, device=device, kernel=kernel)
    with torch.no_grad():
        forest.trees[0].splits.bias[40] = torch.nan
    assert forest(features, labels).isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logits_are_walked_in_float32(kernel, device, dtype):
    forest, _, labels = random_case(10, device=device, kernel=kernel)
    tree, f = forest.trees[0], 3 * torch.randn(6, 1023).to(dtype)
    pi, y = forest.leaf_distributions(0).cpu(), labels.cpu()
    assert_close(tree.kernels.route(f.to(device)), reference.routing(f), atol=1e-17)
    losses, gradient = tree.kernels.walk(f.to(device, copy=True), labels, tree.leaves, None)
    assert_close(losses, reference.loss(f, pi, y))
    assert gradient.dtype == dtype
    expected = reference.split_gradient(f, pi, y)
    torch.testing.assert_close(gradient.cpu().double(), expected, rtol=2**-7, atol=1e-7)


@pytest.mark.parametrize("inputs", [8, 9, 700])
def test_weights_spread_to_their_inputs_and_gather_back(kernel, device, inputs):
    splits = Forest(inputs, 2, 1, 4, inputs * 2 // 3, kernel=kernel).to(device).trees[0].splits
    chosen = np.unpackbits(splits.mask.cpu().numpy(), axis=1, bitorder="little")[:, :inputs]
    expected = np.zeros((15, inputs), np.float32)
    expected[chosen == 1] = splits.weight.detach().cpu().numpy().ravel()
    dense = splits.matrix()[: len(splits.weight), :inputs]  # less a GPU's padding
    assert np.array_equal(dense.cpu(), expected)
    assert (
        splits.kernels_for(dense).gather(dense, splits.mask, inputs * 2 // 3).equal(splits.weight)
    )


def test_the_histogram_of_split_outputs_is_numpys(kernel, device):
    forest, _, _ = random_case(9, device=device, kernel=kernel)
    tree, f = forest.trees[0], 8 * torch.randn(6, 511, device=device)
    use = TreeUse([tree], f.device)
    use(tree, f, tree.kernels.route(f))
    expected = np.histogram(f.cpu().double().sigmoid(), 20, (0, 1))[0] / f.numel()
    np.testing.assert_allclose(use.split_histogram(), expected)


def test_threads_change_no_bit_of_the_fused_walk():
    forest, _, labels = random_case(15, samples=64)
    tree, logits = forest.trees[0], torch.randn(64, 2**15 - 1)
    results, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        gradient, counts = logits.clone(), torch.zeros_like(tree.leaves)
        losses, gradient = tree.kernels.walk(gradient, labels, tree.leaves, counts)
        results.append((losses, gradient, counts, tree.kernels.route(logits)))
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_error_on_one_of_torchs_threads_reaches_the_caller():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with pytest.raises(ZeroDivisionError):
        for_each(lambda share: 1 / share, [1, 2, 0, 3])
    torch.set_num_threads(before)
