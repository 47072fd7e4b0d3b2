"""What a user's head or backbone must show before it trains.

They are tried on copies, with random samples, so the run's own weights and draws are untouched.
"""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dndfnet.config.registry import is_plugin_backbone, is_plugin_head
from dndfnet.config.run import Config
from dndfnet.data.splits import open_dataset
from dndfnet.errors import UserError
from dndfnet.forest.tree import Tree
from dndfnet.models.backbone import output_of
from dndfnet.models.forest_head import ForestHead
from dndfnet.models.heads import Head, build_head
from dndfnet.models.network import Network, build_backbone
from dndfnet.models.rehearsal import nudge, require_same_on_any_ranks

_SAMPLES, _IMAGES, _DEPTH = 16, 2, 8
_OPEN_METHODS = "split_logits", "penalty", "leaf_rule"


def has_a_plugin(config: Config) -> bool:
    return is_plugin_head(config.head) or is_plugin_backbone(config.backbone.name)


def check_plugins_ahead(configs: Iterable[Config]) -> None:
    """For a sweep, whose other sides would otherwise train before a plug-in is refused."""
    tried = set()
    for config in configs:
        if (kind := _what_plugins_see(config)) in tried:
            continue
        tried.add(kind)
        samples = open_dataset(config.data.model_copy(update={"stage_dir": None}), "train")
        config, classes = config.for_vectors(samples.width), len(samples.classes)
        with torch.random.fork_rng(devices=[]):
            network = Network(_with_a_small_forest(config), classes)
        check_plugins(config, network, classes)


def _what_plugins_see(config: Config) -> str:
    """Trials that differ only in their rates and seeds need one check between them."""
    groups = config.head_settings, config.forest, config.backbone, config.network
    settings = [group.model_dump(exclude={"lr_multiplier"}) for group in groups]
    return str([config.head, config.data.image_size, *settings])


def _with_a_small_forest(config: Config) -> Config:
    """It has two trees, so that one can be idle."""
    sizes = {"trees": min(config.forest.trees, 2), "depth": min(config.forest.depth, _DEPTH)}
    return config.model_copy(update={"forest": config.forest.model_copy(update=sizes)})


def check_plugins(config: Config, network: Network, classes: int) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if is_plugin_head(config.head):
            _check_head(config, network.widths[-1], classes)
        if is_plugin_backbone(name := config.backbone.name):
            images = torch.randn(_IMAGES, 3, config.data.image_size, config.data.image_size)
            trained = build_backbone(config, config.backbone.pretrained)
            with torch.no_grad():
                trained.train()(images)
            _require_stored(trained, lambda: build_backbone(config), images, f"The backbone {name}")


def _check_head(config: Config, width: int, classes: int) -> None:
    config = _with_a_small_forest(config)
    build = partial(build_head, config, width, classes)
    head, what = build(), f"The head {config.head}"
    if isinstance(head, ForestHead):
        _check_names(head, what)
        _check_methods(head, config, what)
    for name, tree in head.named_modules():
        if isinstance(tree, Tree) and tree.trained_leaves is None and tree not in head.trees:
            raise UserError(
                f"{what} holds a dndfnet.Forest as {name.partition('.trees.')[0]}, whose leaves "
                "nothing would fit. Subclass dndfnet.ForestHead, or build the Forest with "
                "leaf_schedule='gradient'."
            )
    features = torch.randn(_SAMPLES, width) * torch.logspace(-0.5, 1, _SAMPLES)[:, None]
    labels = torch.arange(_SAMPLES) % classes
    loss = head.train().loss(features, labels)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise UserError(f"{what}'s loss must be one number that depends on its weights: the mean.")
    outputs = _require_stored(head, build, features, what)
    if isinstance(head, ForestHead):
        require_same_on_any_ranks(build, features, labels, config.forest.leaf_schedule, what)
    outputs = outputs.view(_SAMPLES, classes)
    add_up = torch.allclose(outputs.sum(1), torch.ones(_SAMPLES), atol=1e-3)
    if 0 <= outputs.min() < outputs.max() <= 1 and (add_up or type(head).loss is Head.loss):
        raise UserError(
            f"{what} gives probabilities, which would be taken for logits. Return logits or "
            "log-probabilities, as from log_softmax(1)."
        )


def _check_names(head: ForestHead, what: str) -> None:
    """An idea that is never called would be reported as a tie with the stock forest."""
    for name in filter(head.changes, ("forward", "members", "probabilities")):
        raise UserError(
            f"{what} overrides {name}, which training does not call. Put the change in one of "
            f"{', '.join(_OPEN_METHODS)}."
        )
    if head.changes("lr_multiplier"):
        raise UserError(
            f"{what} sets lr_multiplier, which a forest does not read. Give forest.lr_multiplier."
        )
    own = [name for name in {*dir(type(head))} - {*dir(ForestHead)} if not name.startswith("_")]
    for method in (each for each in _OPEN_METHODS if not head.changes(each)):
        for name in get_close_matches(method, own, cutoff=0.7):
            if callable(getattr(type(head), name)):
                raise UserError(
                    f"{what} has a method {name}, which dndfnet never calls. Did you mean "
                    f"{method}? If it is a helper, begin its name with an underscore."
                )


def _check_methods(head: ForestHead, config: Config, what: str) -> None:
    head.reach(0.5)
    tree, leaves = head.trees[0], 2**head.depth
    logits, nodes = torch.randn(_SAMPLES, leaves - 1), torch.arange(leaves - 1)
    changed, some = head.split_logits(logits.clone(), nodes), torch.randint(leaves - 1, (2, 3))
    if not (isinstance(changed, Tensor) and changed.shape == logits.shape) or not torch.allclose(
        head.split_logits(logits[:2].gather(1, some), some), changed[:2].gather(1, some), atol=1e-5
    ):
        raise UserError(
            f"{what}'s split_logits must change each logit by itself, as it is also given only a "
            "few samples and nodes. Use `nodes` to tell the splits apart, and draw nothing."
        )
    penalty = head.penalty(tree, torch.randn(leaves).softmax(0).requires_grad_())
    if head.has_a_penalty and not (isinstance(penalty, Tensor) and penalty.numel() == 1):
        raise UserError(f"{what}'s penalty must be one number, as a tensor.")
    if not penalty.requires_grad and penalty != 0:
        raise UserError(
            f"{what}'s penalty has no gradient, so it would change nothing. Compute it from "
            "`routing` or the tree's weights in torch, without item(), detach() or numpy."
        )
    counts = torch.rand(leaves, len(tree.leaves)) * (torch.arange(leaves) > 0)[:, None]
    weights = head.leaf_rule(counts.clone())
    if not (isinstance(weights, Tensor) and weights.shape == counts.shape):
        raise UserError(f"{what}'s leaf_rule must give a tensor of [leaves, classes], as it gets.")
    if not weights.min() >= 0:
        raise UserError(
            f"{what}'s leaf_rule gives a number that is negative or NaN. It must give none, also "
            "for a leaf whose counts are all zero."
        )
    if head.changes("leaf_rule") and config.forest.leaf_schedule == "gradient":
        raise UserError(
            f"{what} has a leaf_rule, which forest.leaf_schedule=gradient would never call. Give "
            "another schedule."
        )


@torch.no_grad()
def _require_stored(
    trained: nn.Module, build: Callable[[], nn.Module], samples: Tensor, what: str
) -> Tensor:
    """Gives the outputs, which a new copy must repeat once it has loaded the state_dict."""
    nudge(trained)
    loaded = build()
    shapes = [{k: v.shape for k, v in each.state_dict().items()} for each in (trained, loaded)]
    if unlike := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise UserError(
            f"{what} could not be loaded again, since {', '.join(unlike)} is not the same in each "
            "new copy. Make all its layers in __init__, at sizes that its settings decide."
        )
    loaded.load_state_dict(trained.state_dict())
    ours, theirs = (_outputs(each, samples, what) for each in (trained, loaded))
    torch.rand(1)  # the next call then draws other numbers, if it draws any
    if not torch.allclose(ours, _outputs(trained, samples, what), equal_nan=True):
        raise UserError(
            f"{what} gives other outputs each time, so no score of it could be repeated. Draw "
            "random numbers only while self.training is true, as nn.Dropout does."
        )
    if not torch.allclose(ours, theirs, rtol=1e-5, atol=1e-6, equal_nan=True):
        lost = ", ".join(_differing(trained, loaded)) or "something that it uses"
        raise UserError(
            f"{what} gives other outputs once it is saved and loaded, since its state_dict lacks "
            f"{lost}. Keep each such value as a parameter, with register_buffer, or in an "
            "nn.ModuleList."
        )
    return ours


def _outputs(module: nn.Module, samples: Tensor, what: str) -> Tensor:
    given = output_of(module, samples, what)
    return torch.cat(
        [x.float().flatten() for x in ([given] if isinstance(given, Tensor) else given)]
    )


def _differing(first: nn.Module, second: nn.Module) -> list[str]:
    """The attributes and buffers that are not the same in both."""
    names = []
    for (path, ours), theirs in zip(first.named_modules(), second.modules(), strict=True):
        values = [vars(each) | dict(each.named_buffers(recurse=False)) for each in (ours, theirs)]
        for name in values[0].keys() - vars(nn.Module()).keys():
            if _as_text(values[0][name]) != _as_text(values[1].get(name)):
                names.append(f"{path}.{name}".removeprefix("model.").removeprefix("."))
    return sorted(names)


def _as_text(value: Any) -> str:
    """All its numbers, and nothing that differs between equal copies, such as an address."""
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, dict | list | tuple):
        return str([*map(_as_text, value.values() if isinstance(value, dict) else value)])
    if isinstance(value, Tensor | np.ndarray):
        return str(value.tolist())
    return str(value) if isinstance(value, int | float | str) else ""
