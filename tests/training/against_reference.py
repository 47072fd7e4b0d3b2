"""Runs the fast step beside the reference step, on any device and ranks, and finds the gaps."""

import numpy as np
import torch

from dndfnet.data.loading import Batch
from dndfnet.data.sampler import Sampler
from dndfnet.models.network import Network
from dndfnet.runtime.device import layout_for, prepare
from dndfnet.training.optimizer import learning_rate
from dndfnet.training.reference import ReferenceStep
from dndfnet.training.step import TrainingStep

CLASSES = 4
# The paper's network and forests, small enough for a step to take a tenth of a second.
NARROW = ["backbone.width=0.125", "data.image_size=32", "forest.trees=2", "forest.depth=4"]
NARROW += ["forest.split_inputs=20", "train.batch_size=24", "train.micro_batch_size=5"]


def pictures(count, side):
    """Coarse noise around a colour for each class, and the labels."""
    random = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % CLASSES
    colours = 60 + 130 * torch.rand(CLASSES, 1, 1, 3, generator=random)
    noise = 50 * torch.randn(count, 4, 4, 3, generator=random)
    pixel_to_patch = torch.arange(side) * 4 // side
    images = colours[labels] + noise[:, pixel_to_patch][:, :, pixel_to_patch]
    return images.clamp(0, 255).byte(), labels


def gaps(config, ranks, steps, samples=None, with_supports=False):
    """The largest relative gaps in "losses", and in each kind of tensor after the last step.

    A tensor's gap is a share of how far the reference has moved it, so a small update counts too.
    The training set has that many `samples`, or is one batch. Also returns the steps' results.
    `with_supports` adds the share of entries that only one of the two has above the leaves' floor.
    """
    images, labels = pictures(samples or config.train.batch_size, config.data.image_size)
    prepare(ranks.device, config.precision)
    torch.manual_seed(config.seed)
    network = Network(config, CLASSES)
    reference = ReferenceStep(network, config, labels.numpy())
    start = {name: tensor.clone() for name, tensor in reference.tensors().items()}
    network.to(ranks.device).lay_out(layout_for(ranks.device, config))
    fast = TrainingStep(network, config, ranks)
    fast.leaves.suit_to(labels.numpy())
    known = labels.numpy() if network.passes.measures_a_part else None
    sampler = Sampler(len(labels), config.train, config.seed, ranks.rank, ranks.size, known)

    def batch_of(indices):
        return Batch(images[indices], labels[indices], torch.from_numpy(indices), [])

    results, expected = [], []
    for step in range(steps):
        indices = sampler.batch(step)
        rate = learning_rate(config.train, step, sampler.steps_per_epoch)
        batches = [batch_of(part) for part in sampler.micro_batches(indices)]
        measured = sampler.measured(indices)
        results.append(fast.run(step, batches, labels.numpy()[indices], rate, measured=measured))
        expected.append(reference.run(step, batch_of(indices), rate))

    losses = np.array([result.head_losses for result in results])
    found = {"losses": np.abs(losses / expected - 1).max()}
    ours, squares = fast.tensors(), {}
    for name, exact in reference.tensors().items():
        error = ours[name].detach().cpu().double() - exact.double()
        moved = exact.double() - start[name].double()
        squares.setdefault(_kind(name), []).append([error.square().sum(), moved.square().sum()])
    for kind, rows in squares.items():
        error, moved = torch.tensor(rows).sum(0).sqrt().tolist()
        assert moved > 0, f"the reference has not moved the {kind}"
        found[kind] = error / moved
    if with_supports:
        pairs = zip(network.trees, reference.network.trees, strict=True)
        least = config.forest.floor / CLASSES + 1e-8
        differ = [(one.leaves.cpu() > least) != (other.leaves > least) for one, other in pairs]
        found["supports"] = torch.stack(differ).float().mean().item()
    return found, results


def _kind(name):
    if name.endswith("leaves"):
        return "leaves"
    part = "heads'" if "classifiers." in name else "backbone's"
    return f"{part} momentum" if name.startswith("momentum/") else f"{part} weights"
