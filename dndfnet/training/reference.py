"""One whole step of dNDF.NET in plain float64 and autograd. Begin reading here.

The paper's step is: draw a tree of each forest, fit its leaves to the batch, take the gradient of
its log-loss, and update the splits and the network by SGD. forest/reference.py has one tree.

A block marked OURS is a rule that we added, and acts only under the setting that it names.
`experiment=paper` has them all, except catching up. Skip them all and the rest is the paper's
method, which is `experiment=literal`. ASSUMED marks a choice where the paper is silent, such as the
rate and the decay, which are lower under `literal`. docs/method.md gives the reasons for both.

At full size there are three heads, a batch has 100,000 images, a split reads 500 features, and a
fit has 20 iterations.

Training never runs this file. The tests hold `TrainingStep` to it, which shares only the layers
and the random numbers with it.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from dndfnet.config.run import Config
from dndfnet.data.loading import Batch
from dndfnet.data.randomness import Purpose, dropout, random_number
from dndfnet.forest import reference as one_tree
from dndfnet.forest.tree import Tree
from dndfnet.inference.saved_run import stored_tensors
from dndfnet.models.network import Network


class ReferenceStep:
    """Trains a float64 copy of `network` on the CPU, with `head=forest` or `head=softmax`."""

    def __init__(self, network: Network, config: Config, training_labels: np.ndarray) -> None:
        _require_covered(config)
        self.network = copy.deepcopy(network).cpu().double().train()
        self.config = config
        self.training_labels = training_labels
        self.momentum = {weight: torch.zeros_like(weight) for weight in self.network.parameters()}

    def run(self, step: int, batch: Batch, rate: float) -> list[float]:
        """Takes one step on the whole batch, in the batch's order. Returns each head's loss."""
        network, forest, seed = self.network, self.config.forest, self.config.seed

        # 1. Draw the tree that trains in this step. ASSUMED: one of each forest.
        trees = [
            head.trees[random_number(seed, Purpose.TREES, step, number) % forest.trees]
            for number, head in enumerate(network.heads)
            if head.trees
        ]

        # 2. The backbone gives each head its features.
        features = network.raw_features(batch.images)
        # OURS, network.standardize_features.
        if self.config.network.standardize_features:
            features = [self.standardize(x) for x in features]

        # 3. Fit the drawn trees' leaves. ASSUMED: first, as in Algorithm 1, and without dropout.
        # `literal` fits here, and `paper` after 5.
        if forest.fit_when == "before":
            for number, tree in enumerate(trees):
                self.fit_leaves(tree, features[number], batch.labels, step)

        # OURS, forest.catch_up_steps, in no preset: a young tree's splits first take steps alone.
        if step / forest.trees < (forest.catch_up_turns or math.inf):
            for number, tree in enumerate(trees):
                self.catch_up(tree, number, features[number].detach(), batch, step)

        # 4. Each head's log-loss, and the gradient of their weighted sum. Leaves get no gradient.
        # ASSUMED, network.dropout: `paper` and `literal` have none, unlike GoogLeNet.
        losses = []
        for number, head in enumerate(network.heads):
            key = random_number(seed, Purpose.DROPOUT, step, number)
            x = dropout(features[number], network.dropout[number], key, batch.indices)
            if trees:
                losses.append(tree_loss(trees[number], x, batch.labels))
            else:
                losses.append(cross_entropy(head(x), batch.labels))
        network.zero_grad()
        loss_weights = torch.tensor(network.loss_weights, dtype=torch.float64)
        (torch.stack(losses) @ loss_weights).backward()

        # 5. Update the backbone and the drawn splits.
        self.update(trees, rate)

        # OURS, forest.fit_when=after: the fit of 3 comes here instead, on the same features.
        if forest.fit_when == "after":
            for number, tree in enumerate(trees):
                self.fit_leaves(tree, features[number], batch.labels, step)
        return [loss.item() for loss in losses]

    @torch.no_grad()
    def update(self, trees: list[Tree], rate: float) -> None:
        """SGD with momentum. ASSUMED: an idle tree has neither decay nor a momentum step."""
        network, train = self.network, self.config.train
        gradients = {w: w.grad for w in network.parameters() if w.grad is not None}

        # ASSUMED, train.clip_norm: the whole gradient has at most this norm. `literal` has none.
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
        if train.clip_norm and norm > train.clip_norm:
            for gradient in gradients.values():
                gradient *= train.clip_norm / norm

        # OURS, forest.level_gain: each level of splits learns faster than the one above it.
        for tree in trees:
            gradients[tree.splits.weight] *= self.level_gains(tree)[:, None]
            gradients[tree.splits.bias] *= self.level_gains(tree)

        # ASSUMED: the heads have a rate of their own, which does not change their decay.
        for name, weight in network.named_parameters():
            if weight not in gradients:
                continue
            is_in_a_head = name.startswith("classifiers.")
            multiplier = self.config.head_settings.lr_multiplier if is_in_a_head else 1.0
            decay = 0.0 if name.endswith("bias") else train.weight_decay / multiplier
            self.momentum[weight] *= train.momentum
            self.momentum[weight] += gradients[weight] + decay * weight
            weight.sub_(rate * multiplier * self.momentum[weight])

        # OURS, forest.max_norm.
        for tree in trees:
            self.bound(tree)

    @torch.no_grad()
    def fit_leaves(self, tree: Tree, x: Tensor, y: Tensor, step: int) -> None:
        """Iterates eq. 12 on this batch, with the splits fixed. π is [leaves, classes]."""
        forest, classes = self.config.forest, len(tree.leaves)
        f = tree.splits(x)
        mu = one_tree.routing(f)
        floor = forest.floor / classes
        last = tree.leaves.T.clone()
        start = torch.full_like(last, 1 / classes)
        # OURS, forest.fit_from=last: the fit starts from this tree's last one.
        if forest.fit_from == "last":
            start = last.clone()

        pi = start
        # OURS, forest.scouts: a class may grow only in the leaves that it already has, and in
        # those that its first few samples reach by always taking the likelier turn.
        if forest.scouts is not None:
            for label in range(classes):
                leaves = one_tree.leaf_by_likelier_turns(f[y == label][: forest.scouts])
                start[leaves, label] = start[leaves, label].clamp_min(floor + 1e-6)
            pi = torch.where(start > floor + 1e-7, start - floor, 0)

        for _ in range(forest.leaf_iterations):
            xi = normalized(mu * pi[:, y].T)  # ξ: each leaf's share of P(y | x)
            counts = xi.T @ one_hot(y, classes).double()
            pi = normalized(counts)
        mass = counts.sum(1, keepdim=True)

        # OURS, forest.scouts: a class leaves a leaf of which it has a negligible share.
        if forest.scouts is not None:
            pi = normalized(torch.where(pi > 1e-6, pi, 0))
        # ASSUMED, forest.floor: no class has probability zero. An unreached leaf is not fitted.
        pi = torch.where(mass > 0, floor + (1 - forest.floor) * pi, start)

        # OURS, forest.fit_per_class, which is idle at the published batch size: if a batch has
        # fewer samples of the rarest class, the leaves are a running mean of the fits to several.
        rarest = np.unique(self.training_labels, return_counts=True)[1].min()
        share = min(1, forest.fit_per_class / rarest)
        batches = share * len(self.training_labels) / self.config.train.batch_size
        earlier_fits = min(batches - 1, step / forest.trees + 1)
        if earlier_fits > 0:
            earlier_mass = earlier_fits * mass.clamp_min(mass.mean())
            pi = (earlier_mass * last + mass * pi) / (earlier_mass + mass)
            if forest.scouts is not None:
                pi = torch.where(pi < floor + 1e-6, floor, pi)
        tree.leaves.copy_(pi.T)

    def standardize(self, x: Tensor) -> Tensor:
        """OURS. The gradient passes through the mean and the variance."""
        # OURS, train.statistics_samples: the batch's first samples stand for all of it.
        measured = x[: self.config.train.statistics_samples]
        variance = measured.var(0, correction=0)
        return (x - measured.mean(0)) / ((variance + variance.mean()) / 2 + 1e-5).sqrt()

    def catch_up(self, tree: Tree, head: int, x: Tensor, batch: Batch, step: int) -> None:
        """OURS. Plain steps at the full rate, with no warm-up, clipping, momentum or decay."""
        forest, train, splits = self.config.forest, self.config.train, tree.splits
        rates = train.lr * forest.lr_multiplier / (1 - train.momentum) * self.level_gains(tree)
        for repeat in range(forest.catch_up_steps):
            key = random_number(self.config.seed, Purpose.CATCH_UP, step, head, repeat)
            dropped = dropout(x, self.network.dropout[head], key, batch.indices)
            loss = tree_loss(tree, dropped, batch.labels)
            of_weight, of_bias = torch.autograd.grad(loss, [splits.weight, splits.bias])
            with torch.no_grad():
                splits.weight.sub_(rates[:, None] * of_weight)
                splits.bias.sub_(rates * of_bias)
                self.bound(tree)

    def level_gains(self, tree: Tree) -> Tensor:
        """OURS. Each split's factor on the rate, which is 1 at level 3."""
        return self.config.forest.level_gain ** (one_tree.levels(tree.depth) - 3)

    def bound(self, tree: Tree) -> None:
        """OURS. Shrinks each split's weights to a norm that rises evenly with its level."""
        if max_norm := self.config.forest.max_norm:
            bounds = max_norm * (one_tree.levels(tree.depth) + 1) / tree.depth
            weight = tree.splits.weight
            weight.mul_((bounds / weight.norm(dim=1)).clamp_max(1)[:, None])

    def tensors(self) -> dict[str, Tensor]:
        """The weights, leaves and momentum, named as in `TrainingStep.tensors`."""
        stored = stored_tensors(self.network)
        # The features' statistics are left out, since no step here keeps them.
        tensors = {name: tensor for name, tensor in stored.items() if "standardizing" not in name}
        for name, weight in self.network.named_parameters():
            tensors[f"momentum/{name}"] = self.momentum[weight]
        return tensors


def tree_loss(tree: Tree, x: Tensor, y: Tensor) -> Tensor:
    """The mean of −log P(y | x). Each split is linear in its own random choice of features."""
    return one_tree.loss(tree.splits(x), tree.leaves.T, y).mean()


def normalized(rows: Tensor) -> Tensor:
    """Divides each row by its sum. A row of zeros stays as it is."""
    sums = rows.sum(1, keepdim=True)
    return torch.where(sums > 0, rows / sums, 0)


def _require_covered(config: Config) -> None:
    """Refuses the settings that this file leaves out, none of which the paper uses."""
    covered = {
        "head": "forest" if config.has_trees else "softmax",
        "backbone.batch_norm": False,
        "backbone.frozen": False,
        "backbone.lr_multiplier": 1,
        "network.normalize_features": False,
        "forest.trees_per_step": "one",
        "forest.leaf_schedule": "batch",
        "softmax.label_smoothing": 0,
        "train.optimizer": "sgd",
        "train.decay_biases": False,
        "train.bias_lr_multiplier": 1,
        "train.weight_decay_samples": None,
    }
    acting = config.effective()
    for key, value in covered.items():
        if acting.get(key, value) != value:
            raise ValueError(f"The reference step needs {key}={value}.")
    if config.backbone.name not in ("googlenet", "lenet") or not all(config.network.loss_weights):
        raise ValueError("The reference step needs googlenet or lenet, and a loss on every head.")
