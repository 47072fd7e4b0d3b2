"""Where the images are, which of them a run uses, and how they are cropped."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from dndfnet.config.base import Settings, derived, setting

Place = Annotated[str, Field(min_length=1)] | None

PATH_KEYS = ("root", "val_root", "cache_dir", "stage_dir")
# Images that the first releases left out, and that their runs must go on without.
LATER_SUFFIXES = (
    *("jfif", "jpe", "mpo", "apng", "gif", "avif", "jp2", "j2k"),
    *("pbm", "pnm", "pfm", "qoi", "pcx", "tga"),
)


class DataConfig(Settings):
    root: Place = setting(
        None, "The data set's folder, a pack, or an .npz of vectors", role="operational"
    )
    val_root: Place = setting(
        None, "The validation samples, if they are not under root", role="operational"
    )
    builtin: Literal["digits", "letter", "mnist"] | None = setting(
        None, "digits serves while root is null; letter and mnist say how root is read"
    )

    image_size: int = setting(100, "The side of the network's square input", ge=28, le=1024)
    train_crop: Literal["resize", "center", "random", "window"] = setting(
        "resize", "The picture squashed, its centre, a random resized crop, or a window of squash"
    )
    eval_crop: Literal["resize", "center", "squash", "border"] = setting(
        "resize", "The same for scoring; squash and border are timm's"
    )
    crop_fraction: float = setting(
        0.875, "The share of the shorter side that a centre crop keeps", ge=0.25, le=1.5
    )
    min_crop_area: float = setting(
        0.08,
        "The least area of a random crop",
        gt=0,
        le=1,
        when=lambda c: c.data.train_crop == "random",
    )
    interpolation: Literal["bilinear", "bicubic"] = setting(
        "bilinear", "The filter that resizes images"
    )
    flip: bool = setting(False, "Mirror half of the training images")
    as_viewed: bool = setting(True, "Upright by EXIF, with transparency over white", formerly=False)
    fill: tuple[int, int, int] = derived((124, 116, 104), "operational")  # timm's, for `border`

    first_classes: int | None = setting(None, "Keep the first N classes in sorted order", ge=2)
    classes: tuple[str, ...] | None = setting(
        None, "Or keep these, given as [a,b] or as a file with one a line", min_length=2
    )
    train_per_class: PositiveInt | None = setting(None, "Keep at most N training samples a class")
    val_per_class: PositiveInt | None = setting(None, "Keep at most N validation samples a class")
    holdout_per_class: int = setting(0, "Set N training samples a class aside for tuning", ge=0)
    holdout_share: float | None = setting(
        None, "But at most this share of each class", formerly=None, gt=0, le=0.5
    )
    skip_suffixes: tuple[str, ...] = setting(
        [], "Kinds of image to leave out, as in [gif]", formerly=LATER_SUFFIXES, role="operational"
    )

    loader: Literal["torch", "dali"] = setting(
        "torch", "What decodes the images", role="operational"
    )
    workers: int = setting(
        4, "Decoding processes a rank, or DALI's threads", ge=0, le=256, role="operational"
    )
    max_unreadable: int = setting(
        100, "Unreadable images to skip in an epoch", ge=0, role="operational"
    )
    cache_dir: Place = setting(
        None,
        "Where indexes and features are kept; null is the user's cache folder",
        role="operational",
    )
    stage_dir: Place = setting(None, "A folder on each node to copy a pack to", role="operational")

    @model_validator(mode="after")
    def _one_choice_of_classes(self) -> Self:
        if self.classes and self.first_classes:
            raise ValueError("give data.classes or data.first_classes, not both")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("data.classes names a class twice")
        return self
