"""Make 1,000 classes of real images: Tiny ImageNet's 200, in four rotations and as negatives.

python -m benchmarks.thousand_classes TINY_IMAGENET OUT
"""

import sys
from pathlib import Path

from PIL import Image, ImageOps
from tqdm import tqdm

from dndfnet.data.decoding.storage import decode, read_bytes
from dndfnet.data.splits import Dataset, open_dataset
from dndfnet.files import locked
from dndfnet.launch.settings import run_config


def variants(image: Image.Image) -> dict[str, Image.Image]:
    turned = {f"{angle:03d}": image.rotate(angle, expand=True) for angle in (0, 90, 180, 270)}
    return turned | {"negative": ImageOps.invert(image)}


def write_variants(images: Dataset, folder: Path) -> None:
    for number in tqdm(range(len(images)), folder.name, disable=None):
        image = decode(read_bytes(images.index.location(int(images.rows[number]))))
        for name, variant in variants(image).items():
            of_class = folder / f"{images.classes[images.labels[number]]}_{name}"
            of_class.mkdir(parents=True, exist_ok=True)
            variant.save(of_class / f"{Path(images.name(number)).stem}_{name}.bmp")


def write_thousand_classes(tiny_imagenet: Path, folder: Path) -> None:
    """110 training and 10 validation images a class, which take 2 GB. Once is enough."""
    subset = ["data.train_per_class=110", "data.val_per_class=10"]
    data = run_config(["experiment=tiny", f"data.root={tiny_imagenet}", *subset]).data
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock"):
        if not (folder / ".complete").exists():
            write_variants(open_dataset(data, "train"), folder / "train")
            write_variants(open_dataset(data, "val"), folder / "val")
            (folder / ".complete").touch()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    write_thousand_classes(Path(sys.argv[1]), Path(sys.argv[2]))
