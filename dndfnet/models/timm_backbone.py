"""Any timm model as a backbone."""

import difflib
from typing import Any

import timm
from timm.data import resolve_model_data_config
from timm.models import get_pretrained_cfg
from torch import Tensor

from dndfnet.errors import UserError
from dndfnet.models.backbone import Backbone


def create_timm_model(name: str, image_size: int | None, **options: Any) -> Any:
    """`image_size` resizes models that are built for one size of input, such as transformers."""
    is_own = ":" not in name  # and not hf-hub:… or local-dir:…
    if is_own and not timm.is_model(name):
        similar = ", ".join(difflib.get_close_matches(name, timm.list_models()))
        raise UserError(
            f"timm has no model named {name!r}. "
            + (f"Similar names: {similar}." if similar else "timm.list_models() lists them.")
        )
    try:
        if is_own and image_size and (defaults := get_pretrained_cfg(name)):
            options |= {"img_size": image_size} if defaults.fixed_input_size else {}
        model = timm.create_model(name, **options)
        if (
            not is_own
            and image_size
            and getattr(model, "pretrained_cfg", {}).get("fixed_input_size")
        ):
            model = timm.create_model(name, img_size=image_size, **options)
        return model
    except Exception as error:  # timm and the hub client raise many kinds
        raise UserError(
            f"timm could not build {name!r}: {error}\nPretrained weights come from "
            "huggingface.co; if this node has no network, fetch them first on one that has."
        ) from error


def grey_level_statistics(model: Any) -> list[list[float]]:
    """The mean and deviation that the model's inputs are standardised by."""
    own = resolve_model_data_config(model)
    return [[255.0 * value for value in own[key]] for key in ("mean", "std")]


class TimmBackbone(Backbone):
    """Taps the model's last stage, or its last three."""

    def __init__(self, name: str, pretrained: bool, taps: int, image_size: int) -> None:
        model = create_timm_model(
            name,
            image_size,
            pretrained=pretrained,
            features_only=True,
            out_indices=tuple(range(-taps, 0)),
        )
        super().__init__(*grey_level_statistics(model))
        self.model = model
        self.channels = model.feature_info.channels()
        self.channels_come_last = getattr(model, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        tapped = self.model(images)
        return [maps.permute(0, 3, 1, 2) for maps in tapped] if self.channels_come_last else tapped
