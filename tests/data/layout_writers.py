"""One small generated data set, and a writer of it for each layout.

    data = small_set()
    root = LAYOUTS["kaggle"](tmp_path / "kaggle", data)

Each class has a colour of its own, so a network can learn the set and a test can tell an
image's true class from its pixels.
"""

import colorsys
import io
import json
import random
import tarfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import scipy.io
from PIL import Image

WORDNET_IDS = (
    *("n01440764", "n01443537", "n01751748", "n02012849"),
    *("n03126707", "n04070727", "n09193705", "n15075141"),
)
DEVKIT = "ILSVRC2012_devkit_t12"
GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"


@dataclass(frozen=True)
class Sample:
    stem: str
    label: str
    jpeg: bytes

    @property
    def file(self) -> str:
        return f"{self.stem}.JPEG"


@dataclass(frozen=True)
class SmallSet:
    classes: tuple[str, ...]
    train: tuple[Sample, ...]
    val: tuple[Sample, ...]  # in the order of their numbers, which is not that of their classes

    def splits(self) -> dict[str, tuple[Sample, ...]]:
        return {"train": self.train, "val": self.val}


def picture(colour, size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """Blobs and grain around a colour. No two crops or mirror images of it are alike."""
    blobs = np.clip(np.array(colour) + rng.normal(0, 35, (6, 6, 3)), 0, 255).astype(np.uint8)
    smooth = np.asarray(Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC))
    grain = rng.normal(0, 6, (size[1], size[0], 1))
    return Image.fromarray(np.clip(smooth + grain, 0, 255).astype(np.uint8))


def encoded(image: Image.Image, format: str = "JPEG", **options) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def class_colour(name: str) -> np.ndarray:
    hue = (3 * WORDNET_IDS.index(name) % len(WORDNET_IDS)) / len(WORDNET_IDS)
    return 255 * np.array(colorsys.hsv_to_rgb(hue, 0.75, 0.8))


def class_seen_in(pixels) -> str:
    mean = np.asarray(pixels, float).reshape(-1, 3).mean(axis=0)
    return min(WORDNET_IDS, key=lambda name: np.abs(class_colour(name) - mean).sum())


def small_set(
    classes: int = 4, train_per_class: int = 5, val_per_class: int = 3, seed: int = 0
) -> SmallSet:
    """Up to eight classes, of JPEGs between 40 and 90 pixels a side."""
    rng = np.random.default_rng(seed)
    names = WORDNET_IDS[:classes]

    def sample(stem: str, label: str) -> Sample:
        width, height = rng.integers(40, 90, 2).tolist()
        return Sample(stem, label, encoded(picture(class_colour(label), (width, height), rng)))

    train = [sample(f"{name}_{7 * n + 2}", name) for name in names for n in range(train_per_class)]
    labels = rng.permutation(names * val_per_class).tolist()
    val = [sample(f"ILSVRC2012_val_{n:08d}", label) for n, label in enumerate(labels, start=1)]
    return SmallSet(names, tuple(train), tuple(val))


def write_files(folder: Path, files: Iterable[tuple[str, bytes]]) -> Path:
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tar_of(files: Iterable[tuple[str, bytes]], mode: str = "w") -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def in_class_folders(prefix: str, samples: Sequence[Sample]) -> list[tuple[str, bytes]]:
    return [(f"{prefix}{sample.label}/{sample.file}", sample.jpeg) for sample in samples]


def flat(prefix: str, samples: Sequence[Sample]) -> list[tuple[str, bytes]]:
    return [(f"{prefix}{sample.file}", sample.jpeg) for sample in samples]


def devkit_files(devkit_order: Sequence[str], truth: Sequence[str]) -> list[tuple[str, bytes]]:
    """meta.mat numbers `devkit_order` from 1, and then an inner node of the hierarchy."""
    rows = [(number, name, "words", 0) for number, name in enumerate(devkit_order, start=1)]
    rows.append((len(rows) + 1, "n00001740", "entity", len(rows)))
    fields = [(field, object) for field in ("ILSVRC2012_ID", "WNID", "words", "num_children")]
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array(rows, dtype=fields).reshape(-1, 1)})
    lines = "".join(f"{devkit_order.index(name) + 1}\n" for name in truth)
    return [
        (f"{DEVKIT}/data/meta.mat", meta.getvalue()),
        (f"{DEVKIT}/data/{GROUND_TRUTH}", lines.encode()),
    ]


def _devkit(data: SmallSet) -> list[tuple[str, bytes]]:
    return devkit_files(data.classes[::-1], [sample.label for sample in data.val])


def _shuffled(samples: Sequence[Sample]) -> list[Sample]:
    return random.Random(0).sample(list(samples), len(samples))


def class_folders(root: Path, data: SmallSet) -> Path:
    files = in_class_folders("train/", data.train) + in_class_folders("val/", data.val)
    return write_files(root, files)


def flat_with_devkit(root: Path, data: SmallSet) -> Path:
    files = in_class_folders("train/", data.train) + flat("val/", data.val) + _devkit(data)
    return write_files(root, files)


def kaggle(root: Path, data: SmallSet) -> Path:
    tree = "ILSVRC/Data/CLS-LOC"
    rows = [f"{s.stem},{s.label} 1 2 30 40 {s.label} 5 6 20 30 \n" for s in _shuffled(data.val)]
    table = ("LOC_val_solution.csv", "".join(["ImageId,PredictionString\n", *rows]).encode())
    files = in_class_folders(f"{tree}/train/", data.train) + flat(f"{tree}/val/", data.val)
    return write_files(root, [*files, table])


def original_tars(root: Path, data: SmallSet) -> Path:
    class_tars = [
        (f"{name}.tar", tar_of(flat("", [s for s in _shuffled(data.train) if s.label == name])))
        for name in data.classes
    ]
    files = {
        "ILSVRC2012_img_train.tar": tar_of(class_tars),
        "ILSVRC2012_img_val.tar": tar_of(flat("", _shuffled(data.val))),
        f"{DEVKIT}.tar.gz": tar_of(_devkit(data), "w:gz"),
    }
    return write_files(root, files.items())


def ids_in_names(root: Path, data: SmallSet) -> Path:
    val = [(f"val/{s.stem}_{s.label}.JPEG", s.jpeg) for s in data.val]
    return write_files(root, flat("train/", data.train) + val)


def webdataset(root: Path, data: SmallSet, shards: int = 3) -> Path:
    for split, samples in (("train", data.train), ("validation", data.val)):
        for shard in range(shards):
            members = []
            for sample in _shuffled(samples)[shard::shards]:
                members.append((f"{sample.stem}.cls", b"%d" % data.classes.index(sample.label)))
                members.append((f"{sample.stem}.jpg", sample.jpeg))
            write_files(root, [(f"imagenet1k-{split}-{shard:04d}.tar", tar_of(members))])
    return root


def parquet(root: Path, data: SmallSet, shards: int = 3, names: Sequence[str] = ()) -> Path:
    """`names` is the class list that the Hub keeps in each file's metadata."""
    (root / "data").mkdir(parents=True)
    features = {"label": {"names": list(names), "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    for split, samples in (("train", data.train), ("validation", data.val)):
        for shard in range(shards):
            rows = [
                {"image": {"bytes": s.jpeg, "path": s.file}, "label": data.classes.index(s.label)}
                for s in _shuffled(samples)[shard::shards]
            ]
            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata),
                root / "data" / f"{split}-{shard:05d}-of-{shards:05d}.parquet",
                row_group_size=3,
            )
    return root


def tiny_imagenet(root: Path, data: SmallSet) -> Path:
    files = [(f"train/{s.label}/images/{s.file}", s.jpeg) for s in data.train]
    files += [(f"train/{name}/{name}_boxes.txt", b"") for name in data.classes]
    rows = "".join(f"{s.file}\t{s.label}\t0\t4\t30\t35\n" for s in data.val)
    files += [*flat("val/images/", data.val), ("val/val_annotations.txt", rows.encode())]
    return write_files(root, files)


LAYOUTS: dict[str, Callable[[Path, SmallSet], Path]] = {
    writer.__name__: writer
    for writer in (
        class_folders,
        flat_with_devkit,
        kaggle,
        original_tars,
        ids_in_names,
        webdataset,
        parquet,
        tiny_imagenet,
    )
}
