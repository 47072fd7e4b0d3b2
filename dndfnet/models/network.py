"""A backbone with a neck and a head at each tap."""

import gc
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dndfnet.config.registry import BACKBONES, is_plugin_head
from dndfnet.config.run import Config
from dndfnet.errors import UserError
from dndfnet.models import controls, googlenet, lenet  # noqa: F401  (they register themselves)
from dndfnet.models.backbone import Backbone, Definition, NoBackbone, PlainBackbone
from dndfnet.models.classifier import Classifier
from dndfnet.models.heads import build_head
from dndfnet.models.necks import Neck
from dndfnet.models.standardizer import Standardizer

_OUR_BACKBONES = ("googlenet", "lenet")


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
        # Features that training cannot change are measured once, on the whole training set.
        self.standardizes_by_batch = settings.standardize_features and learnt
        self.standardizing = nn.ModuleList(
            Standardizer(width, learnt) for width in self.widths if settings.standardize_features
        )
        # Columns far from zero keep their digits only if they are centred before any rounding.
        self._takes_float64 = settings.standardize_features and not settings.normalize_features
        self.lay_out("channels_last")
        if config.has_trees and is_plugin_head(config.head):
            gc.collect()  # an earlier one may refer to itself, and so still hold its memory
        with torch.device(head_device if config.has_trees else "cpu"):
            self.classifiers = nn.ModuleList(build_head(config, n, classes) for n in self.widths)
        self._is_ours = bool(config.backbone.inputs) or config.backbone.name in _OUR_BACKBONES
        self._has_our_loss = not is_plugin_head(config.head) or self.heads[0].has_the_stock_loss

    @property
    def treats_samples_alone(self) -> bool:
        """Batch norm sees each micro-batch, and so may the dropout of a timm model that trains."""
        is_fixed = self.frozen or self.frozen_statistics
        parts = [self.necks, self.classifiers] if is_fixed else [self]
        has_norms = any(isinstance(each, _BatchNorm) for part in parts for each in part.modules())
        return (self._is_ours or self.frozen) and not has_norms

    @property
    def measures_a_part(self) -> bool:
        """Whether `train.statistics_samples` applies, which gives a micro-batch few classes."""
        is_safe = self.treats_samples_alone and self._has_our_loss
        return self.standardizes_by_batch and not self.frozen and is_safe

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
        norms = [module for module in self.modules() if isinstance(module, _BatchNorm)]
        return [norm for norm in norms if norm.training and norm.track_running_stats]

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
        for module in self.backbone.modules() if self.frozen_statistics else ():
            if isinstance(module, _BatchNorm):
                module.eval()
        return self

    def _tapped(self, samples: Tensor) -> list[Tensor]:
        if samples.ndim == 2:  # vectors, which are maps of one pixel
            if not self._takes_float64:
                samples = samples.to(self.backbone.mean.dtype)
            return list(samples[:, :, None, None].split(self.backbone.channels, dim=1))
        images = self.backbone.standardize(samples)
        return self.backbone(images if self.layout == "channels_last" else images.contiguous())

    def _taps_of(self, head: int) -> slice:
        return slice(0 if self.star_links else head, head + 1)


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
