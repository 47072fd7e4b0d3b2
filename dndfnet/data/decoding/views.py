"""The crops that the settings ask for, and whether decoded images can still give them."""

from typing import Any, Literal

from dndfnet.config.data import DataConfig
from dndfnet.data.dataset import Dataset, Resizing
from dndfnet.data.decoding.crops import View
from dndfnet.errors import UserError

ViewName = Literal["train", "eval", "ten_crop"]


def view_of(config: DataConfig, name: ViewName) -> View:
    crops: dict[str, Any] = {"train": config.train_crop, "eval": config.eval_crop}
    # A model that has seen only squashed pictures gets its ten crops from one.
    crops["ten_crop"] = "ten_squashed" if config.train_crop in ("resize", "window") else "ten"
    return View(
        crop=crops[name],
        size=config.image_size,
        interpolation=config.interpolation,
        crop_fraction=config.crop_fraction,
        min_crop_area=config.min_crop_area,
        flip=config.flip and name == "train",
        fill=config.fill if name == "eval" and config.eval_crop == "border" else (0, 0, 0),
        as_viewed=config.as_viewed,
    )


def resizing_of(view: View) -> Resizing:
    """The settings that decide the pixels, as a pack records them."""
    resizing: Resizing = {"as_viewed": str(view.as_viewed).lower()}
    if view.crop != "whole":
        resizing |= {
            "image_size": view.size,
            "crop": view.crop,
            "interpolation": view.interpolation,
        }
    if view.crop not in ("whole", "resize"):
        resizing["crop_fraction"] = view.crop_fraction
    return resizing


def is_cropped(images: Dataset) -> bool:
    return bool(images.pixels and "crop" in (images.pixels.resizing or {}))


def spelt_out(resizing: Resizing | None) -> str:
    if resizing is None:
        return "each image at its own size"
    return " ".join(f"{key}={value}" for key, value in resizing.items())


def require_view(images: Dataset, config: DataConfig, name: ViewName) -> None:
    """Refuse a pack whose pixels are not the ones that the original files would give."""
    if images.pixels is None or (stored := images.pixels.resizing) is None:
        return
    if name == "ten_crop" and is_cropped(images):
        origin = images.pixels.origin
        gone = f"Its images are no longer in {origin}. " if origin else ""
        raise UserError(
            f"The pack {images.index.folder} holds one crop of each image, and ten are needed. "
            f"{gone}Give the original validation images as data.val_root=DIR."
        )
    wanted = resizing_of(view_of(config, name))
    if differing := [key for key in stored if stored[key] != wanted.get(key)]:

        def overrides(resizing: Resizing) -> str:
            keys = {key: f"{name}_crop" if key == "crop" else key for key in differing}
            return " ".join(f"data.{keys[key]}={resizing[key]}" for key in keys if key in resizing)

        raise UserError(
            f"The pack {images.index.folder} holds images made with {overrides(stored)}, but "
            f"this run has {overrides(wanted)}. Use the pack's settings, or pack again."
        )
