"""Keeping the samples that a model has trained on out of its scores."""

from dataclasses import replace

import numpy as np

from dndfnet.config.run import Config
from dndfnet.data.contents import among, comparable, contents
from dndfnet.data.splits import Dataset, as_files
from dndfnet.errors import UserError
from dndfnet.evaluation.published import benchmark_of
from dndfnet.inference.origin import Origin, names_of, training_samples

_MOST_DUPLICATES = 0.15  # as a share of a published test set; a tenth of Letter's are


def seen_among(images: Dataset, origin: Origin, config: Config) -> np.ndarray:
    """By its contents, or by its name where those of its namesake are not on record."""
    cache, names = config.data.cache_dir, names_of(images)
    read = contents(images, cache)
    read |= contents(images, cache, of=among(names, origin.names) & (read == 0))
    seen = (read != 0) & among(read, origin.contents)
    unknown = origin.names[~comparable(origin.contents, read.max())]
    suspects = among(names, unknown) & (read != 0) & ~seen
    if suspects.any() and (training := training_samples(config.data, images.classes)):
        # Both splits may have a cat/0.bmp.
        theirs = names_of(training)
        namesakes = contents(training, cache, of=among(theirs, names[suspects]))
        suspects &= ~among(names, theirs) | among(read, namesakes)
    return seen | suspects | _copies_in_another_form(images, read, origin, config)


def _copies_in_another_form(
    images: Dataset, read: np.ndarray, origin: Origin, config: Config
) -> np.ndarray:
    """A pack's pixels never equal a file's bytes, so both sides are read again in one form."""
    data = config.data
    in_another_form = (origin.contents != 0) & ~comparable(origin.contents, read.max())
    training = training_samples(data, images.classes) if in_another_form.any() else None
    if not training:
        return np.zeros(len(images), bool)
    trained_on = among(names_of(training), origin.names[in_another_form])
    theirs = contents(training, data.cache_dir, of=trained_on)
    if not comparable(theirs, read.max()).any():
        theirs = contents(as_files(training, data), data.cache_dir, of=trained_on)
        read = contents(as_files(images, data), data.cache_dir, of=read != 0)
    return (read != 0) & among(read, theirs)


def without_seen(images: Dataset, seen: np.ndarray, config: Config, split: str) -> Dataset:
    """A published test set stays whole. Either way, the set says how many there were."""
    if not seen.any():
        return images
    those = f"of the {len(images):,} {'validation' if split == 'val' else 'held-out'} {config.unit}"
    if seen.all():
        raise UserError(
            f"The model has trained on all {those} of {images.index.folder}, in this run or in one "
            "that it started from. Give others as data.val_root, and use no hold-out; or hold "
            "the same samples out from the first run on."
        )
    benchmark = benchmark_of(config)
    shape = "val", benchmark.samples, benchmark.classes
    if (split, len(images), len(images.classes)) == shape and seen.mean() <= _MOST_DUPLICATES:
        note = "are duplicates of training samples, and are scored, as in the published protocol"
    else:
        images, note = images.select(~seen), "were trained on, and are left out"
    return replace(images, assumptions=(*images.assumptions, f"{seen.sum():,} {those} {note}."))
