"""Where the images are, which of them a run uses, and how they are cropped."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from dndfnet.config.base import Settings, derived, setting

Place = Annotated[str, Field(min_length=1)] | None

PATH_KEYS = ("root", "val_root", "cache_dir", "stage_dir")


class DataConfig(Settings):
    root: Place = setting(
        None,
        "The data: a folder of images, a pack, or an .npz file of vectors.",
        role="operational",
    )
    val_root: Place = setting(
        None, "The validation samples. Give it if they are not under data.root.", role="operational"
    )
    builtin: Literal["digits", "letter", "mnist"] | None = setting(
        None,
        "A data set with a format of its own. digits needs no data.root; letter and mnist read it.",
    )

    image_size: int = setting(
        100,
        "The side of the network's square input, in pixels. The cost grows with its square.",
        ge=28,
        le=1024,
    )
    train_crop: Literal["resize", "center", "random", "window"] = setting(
        "resize",
        "How a training picture is made square: squashed (resize), cut at its centre, cut and "
        "resized at random, or a random window of a squashed picture.",
    )
    eval_crop: Literal["resize", "center", "squash", "border"] = setting(
        "resize",
        "How a scored picture is made square. squash and border match some of timm's models.",
    )
    crop_fraction: float = setting(
        0.875, "The share of the shorter side that a centre crop keeps.", ge=0.25, le=1.5
    )
    min_crop_area: float = setting(
        0.08,
        "The least share of the picture that a random crop keeps. Lower it for stronger "
        "augmentation.",
        gt=0,
        le=1,
        when=lambda c: c.data.train_crop == "random",
    )
    interpolation: Literal["bilinear", "bicubic"] = setting(
        "bilinear", "The filter that resizes images. Match it to a pretrained backbone's."
    )
    flip: bool = setting(
        False, "Mirrors half of the training images. Turn it on if a run overfits."
    )
    as_viewed: bool = setting(
        True,
        "Turns pictures upright by their EXIF tags, and puts white behind transparency. "
        "ImageNet's published errors do neither.",
    )
    fill: tuple[int, int, int] = derived((124, 116, 104), "operational")  # timm's, for `border`

    first_classes: int | None = setting(
        None, "Keeps only the first N classes in sorted order, for a smaller problem.", ge=2
    )
    classes: tuple[str, ...] | None = setting(
        None,
        "Keeps only these classes, given as [a,b] or as a file with one on each line.",
        min_length=2,
    )
    train_per_class: PositiveInt | None = setting(
        None, "Keeps at most N training samples of each class, after any hold-out."
    )
    val_per_class: PositiveInt | None = setting(
        None, "Keeps at most N validation samples of each class."
    )
    holdout_per_class: int = setting(
        0,
        "Sets N training samples of each class aside, and scores those during training. Give it "
        "whenever you tune.",
        ge=0,
    )
    holdout_share: float | None = setting(
        None,
        "Limits the hold-out to this share of each class. It protects small classes.",
        gt=0,
        le=0.5,
        when=lambda c: c.data.holdout_per_class,
    )
    skip_suffixes: tuple[str, ...] = setting(
        [], "Kinds of image file to leave out, as in [gif].", role="operational"
    )

    loader: Literal["torch", "dali"] = setting(
        "torch",
        "What decodes the images. dali can use the GPU, and needs NVIDIA DALI.",
        role="operational",
    )
    workers: int = setting(
        4,
        "The decoding processes of each rank, or DALI's threads. Raise it if loading takes much "
        "of a step.",
        ge=0,
        le=256,
        role="operational",
    )
    max_unreadable: int = setting(
        100,
        "How many unreadable images an epoch may skip before the run stops.",
        ge=0,
        role="operational",
    )
    cache_dir: Place = setting(
        None,
        "Where indexes and stored features are kept. By default it is your cache folder; on a "
        "cluster, choose one that all nodes see.",
        role="operational",
    )
    stage_dir: Place = setting(
        None,
        "A folder on each node to copy a pack to. Give it if the shared file system is slow.",
        role="operational",
    )

    @model_validator(mode="after")
    def _one_choice_of_classes(self) -> Self:
        if self.classes and self.first_classes:
            raise ValueError("give data.classes or data.first_classes, not both")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("data.classes names a class twice")
        return self
