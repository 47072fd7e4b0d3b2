"""Any timm model as a backbone."""

import difflib
import textwrap
from contextlib import ExitStack
from typing import Any

import timm
import torch
from timm.data import resolve_model_data_config
from timm.models import PretrainedCfg, _hub, get_pretrained_cfg
from torch import Tensor

from dndfnet.errors import UserError
from dndfnet.models.backbone import Backbone, Definition

_OFFLINE = "It comes from huggingface.co; if this node has no network, fetch it on one that has."
_OF_THE_INPUT = "input_size", "fixed_input_size", "mean", "std"


def definition_of(name: str) -> Definition | None:
    """All that it takes to build a hf-hub: or local-dir: model. Others need only their names."""
    source, is_elsewhere, place = name.partition(":")
    if not is_elsewhere:
        return None
    try:
        if source == "local-dir":
            own, architecture, arguments = _hub.load_model_config_from_path(place)
        else:
            own, architecture, arguments = _hub.load_model_config_from_hf(place)
    except Exception as error:  # timm and the hub client raise many kinds
        fix = "Put its folder back there." if source == "local-dir" else _OFFLINE
        raise UserError(f"timm could not find {name!r}: {error}\n{fix}") from error
    kept = {key: own[key] for key in _OF_THE_INPUT if key in own}
    return {"architecture": architecture, "arguments": arguments, "pretrained_cfg": kept}


def create_timm_model(
    name: str, image_size: int | None, definition: Definition | None = None, **options: Any
) -> Any:
    """`image_size` resizes models that are built for one size of input, such as transformers.

    An export has its model's `definition`, which is then not looked for.
    """
    definition = definition or definition_of(name)
    architecture = definition["architecture"] if definition else name
    if not timm.is_model(architecture):
        name = architecture
        similar = ", ".join(difflib.get_close_matches(name, timm.list_models()))
        raise UserError(
            f"timm has no model named {name!r}. "
            + (f"Similar names: {similar}." if similar else "timm.list_models() lists them.")
            + " If it is a plug-in's backbone, install that."
        )
    try:
        usual = get_pretrained_cfg(architecture) or PretrainedCfg()
        own = definition["pretrained_cfg"] if definition else usual.to_dict()
        if image_size and own.get("fixed_input_size"):
            options["img_size"] = image_size
        if definition and not options["pretrained"]:
            no_files = {"pretrained_cfg": own, "checkpoint_path": None}
            return timm.create_model(architecture, **definition["arguments"] | options | no_files)
        return timm.create_model(name, **options)
    except Exception as error:  # timm and the hub client raise many kinds
        if "in loading state_dict" in str(error):
            raise UserError(
                f"The weights of {name!r} do not fit its layers: "
                f"{textwrap.shorten(str(error).partition(':')[2], 300)}\nIf they have a prefix "
                "or a wrapper, give their file as backbone.init_from."
            ) from error
        fix = f"\n{_OFFLINE}" if options["pretrained"] and "local-dir:" not in name else ""
        raise UserError(f"timm could not build {name!r}: {error}{fix}") from error


def grey_level_statistics(model: Any) -> list[list[float]]:
    """The mean and deviation that the model's inputs are standardised by."""
    own = resolve_model_data_config(model)
    return [[255.0 * value for value in own[key]] for key in ("mean", "std")]


class TimmBackbone(Backbone):
    """The last tap is the embedding that the model's classifier reads, as a map of one pixel.

    The others are the maps of the stages before the last.
    """

    def __init__(
        self, name: str, pretrained: bool, taps: int, image_size: int, definition: Definition | None
    ) -> None:
        # timm requires every weight only of a model that still has its classifier.
        model = create_timm_model(name, image_size, definition, pretrained=pretrained)
        model.reset_classifier(0)
        super().__init__(*grey_level_statistics(model))
        self.model, self._stages = model, list(range(-taps, -1))
        self.measure(name, taps, image_size)

    def forward(self, images: Tensor) -> list[Tensor]:
        model = self.model
        if not self._stages:
            last, earlier = model.forward_features(images), []
        elif hasattr(model, "forward_intermediates"):
            last, earlier = model.forward_intermediates(images, indices=[*self._stages, -1])
            earlier = earlier[:-1]
        else:
            last, earlier = self._through_hooks(images)
        return [*earlier, model.forward_head(last, pre_logits=True)[:, :, None, None]]

    def _through_hooks(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        earlier: list[Tensor] = []
        with ExitStack() as hooks:
            for stage in self._stages:
                layer = self.model.get_submodule(self.model.feature_info[stage]["module"])
                hooks.enter_context(layer.register_forward_hook(lambda *io: earlier.append(io[2])))
            return self.model.forward_features(images), earlier


class TimmMaps(Backbone):
    """Every tap is a stage's map, the last one too: `backbone.embedding=false`."""

    def __init__(
        self, name: str, pretrained: bool, taps: int, image_size: int, definition: Definition | None
    ) -> None:
        if pretrained:  # features_only would pass over weights that are missing
            with torch.random.fork_rng(devices=[]):
                create_timm_model(name, image_size, pretrained=True)
        model = create_timm_model(
            name,
            image_size,
            definition,
            pretrained=pretrained,
            features_only=True,
            out_indices=tuple(range(-taps, 0)),
        )
        super().__init__(*grey_level_statistics(model))
        self.model = model
        self.channels = model.feature_info.channels()
        self.channels_come_last = getattr(model, "output_fmt", None) == "NHWC"
        self._whole = name, image_size, definition

    def past_the_last_tap(self) -> set[str]:
        with torch.random.fork_rng(devices=[]):
            return set(create_timm_model(*self._whole, pretrained=False).state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        tapped = self.model(images)
        return [maps.permute(0, 3, 1, 2) for maps in tapped] if self.channels_come_last else tapped
