"""A backbone with a neck and a head at each tap."""

import gc
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dndfnet.config.passes import Traits, plan_passes
from dndfnet.config.registry import BACKBONES, is_plugin_head
from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.models import controls, googlenet, lenet  # noqa: F401  (they register themselves)
from dndfnet.models.backbone import Backbone, Definition, NoBackbone, PlainBackbone
from dndfnet.models.classifier import Classifier
from dndfnet.models.forest_head import ForestHead
from dndfnet.models.heads import build_head
from dndfnet.models.necks import Neck
from dndfnet.models.standardizer import Standardizer


class Network(Classifier):
    """Dropout is not here: it belongs to the training step."""

    def __init__(
        self,
        config: Config,
        classes: int,
        *,
        pretrained: bool = False,
        head_device: str = "cpu",
        definition: Definition | None = None,
    ) -> None:
        """The planner passes `head_device="meta"` to see a forest's shapes at no cost."""
        super().__init__()
        settings, taps = config.network, config.backbone.taps
        self.frozen = config.backbone.frozen
        self.frozen_statistics = config.backbone.frozen_statistics
        self.backbone_lr_multiplier = config.backbone.lr_multiplier
        self.star_links = settings.star_links
        self.dropout = settings.dropout[-taps:]
        self.loss_weights = settings.loss_weights[-taps:]
        self.votes = [1 / taps] * taps if settings.predict == "mean" else [0.0] * (taps - 1) + [1.0]

        # Built before the heads, so that a forest and its control start from the same backbone.
        self.backbone = build_backbone(config, pretrained, definition)
        self.backbone.requires_grad_(not self.frozen)
        necks = [
            Neck(
                sum(self.backbone.channels[self._taps_of(head)]),
                side_layers=settings.side_layers and head < taps - 1,
                batch_norm=config.backbone.batch_norm,
                normalize=settings.normalize_features,
                factor=config.backbone.width if config.backbone.name == "googlenet" else 1.0,
            )
            for head in range(taps)
        ]
        self.necks = nn.ModuleList(necks)
        self.widths = [neck.width for neck in necks]
        learnt = bool(self.shared_parameters())
        self.standardizing = nn.ModuleList()
        if settings.standardize_features:
            self.standardizing.extend(Standardizer(width, learnt) for width in self.widths)
        # Columns far from zero keep their digits only if they are centred before any rounding.
        self._takes_float64 = settings.standardize_features and not settings.normalize_features
        self.lay_out("channels_last")
        if config.has_trees and is_plugin_head(config.head):
            gc.collect()  # an earlier one may refer to itself, and so still hold its memory
        with torch.device(head_device if config.has_trees else "cpu"):
            self.classifiers = nn.ModuleList(build_head(config, n, classes) for n in self.widths)
        self.passes = plan_passes(config, self._traits())
        self.train()  # which leaves frozen layers in eval mode

    def _traits(self) -> Traits:
        head = self.heads[0]
        return Traits(
            has_weights_below_the_heads=bool(self.shared_parameters()),
            head_has_batch_norm=bool(_batch_norms(head)),
            head_has_the_stock_loss=head.has_the_stock_loss,
            head_has_a_penalty=head.has_a_penalty,
            head_can_go_by_class=isinstance(head, ForestHead) and head.can_go_by_class,
        )

    def lay_out(self, layout: str) -> Self:
        """The order of the feature maps in memory, which changes only the speed and rounding."""
        self.layout = layout
        order = torch.channels_last if layout == "channels_last" else torch.contiguous_format
        for part in (self.backbone, self.necks):
            part.to(memory_format=order)  # type: ignore[call-overload]
        return self

    @property
    def standardizers(self) -> list[Standardizer]:
        return cast(list[Standardizer], list(self.standardizing))

    def shared_parameters(self) -> list[nn.Parameter]:
        """The trainable parameters below the heads."""
        parameters = [*self.backbone.parameters(), *self.necks.parameters()]
        return [parameter for parameter in parameters if parameter.requires_grad]

    def active_parameters(self) -> list[nn.Parameter]:
        of_heads = [parameter for head in self.heads for parameter in head.active_parameters()]
        return self.shared_parameters() + of_heads

    def training_norms(self) -> list[_BatchNorm]:
        """The batch-norm layers that a forward pass would update."""
        return [norm for norm in _batch_norms(self) if norm.training and norm.track_running_stats]

    def features(self, images: Tensor) -> list[Tensor]:
        return [self.standardize(head, raw) for head, raw in enumerate(self.raw_features(images))]

    def standardize(self, head: int, raw: Tensor) -> Tensor:
        return self.standardizing[head](raw) if self.standardizing else raw

    def raw_features(self, images: Tensor) -> list[Tensor]:
        # One image has no batch statistics, so it is normalised by the running ones.
        alone = self.training and len(images) == 1
        with _switched_off("training", self.training_norms() if alone else []):
            tapped = self._tapped(images)
            return [neck(tapped[self._taps_of(head)]) for head, neck in enumerate(self.necks)]

    def pooled(self, images: Tensor) -> Tensor:
        """All taps' maps, averaged. Without side layers, this can stand in for the images."""
        return torch.cat([maps.mean((2, 3)) for maps in self._tapped(images)], dim=1)

    @torch.no_grad()
    def features_for_leaves(self, images: Tensor) -> list[Tensor]:
        """The raw features of a training pass, but leaving batch norm's statistics alone."""
        with _switched_off("track_running_stats", self.training_norms() if len(images) > 1 else []):
            return self.raw_features(images)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        if self.frozen_statistics:
            for norm in _batch_norms(self.backbone):
                norm.eval()
        return self

    def ensure_training(self) -> Self:
        """Scoring leaves it in eval mode. Switching every layer anew would slow a small step."""
        return self if self.training else self.train()

    def _tapped(self, samples: Tensor) -> list[Tensor]:
        if samples.ndim == 2:  # vectors, which are maps of one pixel
            if not self._takes_float64:
                samples = samples.to(self.backbone.mean.dtype)
            return list(samples[:, :, None, None].split(self.backbone.channels, dim=1))
        images = self.backbone.standardize(samples)
        return self.backbone(images if self.layout == "channels_last" else images.contiguous())

    def _taps_of(self, head: int) -> slice:
        return slice(0 if self.star_links else head, head + 1)


def _batch_norms(part: nn.Module) -> list[_BatchNorm]:
    return [module for module in part.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def _switched_off(flag: str, norms: list[_BatchNorm]) -> Iterator[None]:
    for norm in norms:
        setattr(norm, flag, False)
    try:
        yield
    finally:
        for norm in norms:
            setattr(norm, flag, True)


def build_backbone(
    config: Config, pretrained: bool = False, definition: Definition | None = None
) -> Backbone:
    settings = config.backbone
    if settings.inputs:
        return NoBackbone(settings.inputs)
    name, taps, size = settings.name, settings.taps, config.data.image_size
    if kind := BACKBONES.get(name):
        takes = inspect.signature(kind).parameters
        if settings.pretrained and "pretrained" not in takes:
            raise UserError(
                f"The backbone {name} has no argument `pretrained`. Give backbone.pretrained=false."
            )
        offered = settings.model_dump(include={"batch_norm", "taps"})
        offered |= {"image_size": size, "pretrained": pretrained}
        if name == "googlenet":  # a plug-in's own `width` means something else
            offered["width"] = settings.width
        model = kind(**{key: value for key, value in offered.items() if key in takes})
        return model if isinstance(model, Backbone) else PlainBackbone(model, name, taps, size)
    from dndfnet.models.timm_backbone import TimmBackbone, TimmMaps  # timm is slow to import

    of_timm = TimmBackbone if settings.embedding else TimmMaps
    return of_timm(settings.source, pretrained, taps, size, definition)
