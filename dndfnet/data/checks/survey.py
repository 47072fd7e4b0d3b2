"""What `dndfnet-data check` says about a split."""

import numpy as np

from dndfnet.data.contents import contents
from dndfnet.data.dataset import Dataset
from dndfnet.data.decoding.batches import Batcher, Unreadable, default_decoder, in_requests
from dndfnet.data.decoding.crops import View
from dndfnet.data.decoding.views import spelt_out
from dndfnet.data.finding.class_names import class_names, imagenet_classes
from dndfnet.data.finding.index import WORDNET_ID
from dndfnet.data.finding.layouts.places import Part
from dndfnet.data.finding.layouts.scan import a_few
from dndfnet.data.image_bar import image_bar

_FULL_IMAGENET: dict[Part, str] = {
    "train": "1,281,167",
    "val": "50,000",
    "unsplit": "1,281,167 for training and 50,000 for validation",
}
_CHEAPEST_VIEW = View("resize", 1, "bilinear", crop_fraction=1, min_crop_area=1, flip=False)


def describe(part: Part, images: Dataset) -> list[str]:
    counts = np.bincount(images.labels, minlength=len(images.classes))
    fewest, most = counts[counts > 0].min(), counts.max()
    facts = {
        "layout": images.index.layout,
        "images": f"{len(images):,} (all of ImageNet has {_FULL_IMAGENET[part]})",
        "classes": _describe_classes(images),
        "images a class": f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}",
        "fingerprint": images.fingerprint,
    }
    if absent := [name for name, count in zip(images.classes, counts, strict=True) if not count]:
        facts["no images of"] = a_few(absent)
    if images.pixels:
        facts["stored as"] = spelt_out(images.pixels.resizing)
    if images.index.layout == "parquet":
        facts["advice"] = "parquet is slow to read in random order; pack it before training"
    return [f"{part}: {images.index.folder}"] + [f"  {k:<15} {v}" for k, v in facts.items()]


def _describe_classes(images: Dataset) -> str:
    ends = images.classes[0], images.classes[-1]
    first, last = (
        name if name == readable else f"{name} ({readable})"
        for name, readable in zip(ends, class_names(ends), strict=True)
    )
    text = f"{len(images.classes):,}, from {first} to {last}"
    if any(map(WORDNET_ID.fullmatch, images.classes)):
        text += f"; {len(imagenet_classes().keys() & images.classes):,} of ImageNet's 1,000"
    return text


def in_both(train: Dataset, val: Dataset, cache_dir: str | None) -> list[tuple[str, str]]:
    """The name of each validation image that is a copy, with that of the training image."""
    sizes = [images.index.sizes[images.rows] for images in (train, val)]
    # Only files of one length can be copies, so most training images need not be read again.
    theirs = contents(train, cache_dir, of=np.isin(sizes[0], sizes[1]) | bool(train.pixels))
    ours = contents(val, cache_dir, of=np.isin(sizes[1], sizes[0]) | bool(val.pixels))
    original = {
        int(theirs[i]): i for i in np.flatnonzero(np.isin(theirs, ours[ours != 0])).tolist()
    }
    copies = [(i, original[digest]) for i, digest in enumerate(ours.tolist()) if digest in original]
    return [(val.name(i), train.name(j)) for i, j in copies]


def unreadable_images(part: Part, images: Dataset, workers: int) -> list[Unreadable]:
    """Decode every image. A pack remembers what was unreadable when it was made."""
    if images.pixels:
        known = images.pixels.unreadable
        failed = np.flatnonzero(np.isin(images.rows, list(known))).tolist()
        return [Unreadable(i, images.name(i), known[int(images.rows[i])]) for i in failed]
    found: list[Unreadable] = []
    batcher = Batcher(images, _CHEAPEST_VIEW, _CHEAPEST_VIEW.shape, skips_denied=True)
    with (
        default_decoder(images, workers) as decoder,
        batcher.batches(in_requests(images.storage_order()), decoder) as batches,
        image_bar(f"Decoding {part}", len(images)) as bar,
    ):
        for batch in batches:
            found += batch.unreadable
            bar.update(len(batch.indices) + len(batch.unreadable))
    return sorted(found)
