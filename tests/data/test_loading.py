"""What both loaders promise: the right pixels, in the order asked for, whatever the files."""

import importlib.util
import itertools
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

from dndfnet.data.decoding.crops import View, sample_bits
from dndfnet.data.loading import Request, check_loader, load
from dndfnet.data.splits import open_dataset
from dndfnet.errors import UserError
from tests.data import layout_writers as write
from tests.data.helpers import load_all, names, settings

needs_dali = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")),
    reason="DALI is not installed: pip install '.[dali-cuda13]'",
)
both_loaders = pytest.mark.parametrize("loader", ["torch", pytest.param("dali", marks=needs_dali)])
AUGMENTED = {"train_crop": "random", "flip": True}


def through(transform, root, images):
    files = [Image.open(root / "val" / name).convert("RGB") for name in names(images)]
    return torch.from_numpy(np.array([transform(image) for image in files]))


def differences(first, second):
    """The mean difference of each image, in grey levels."""
    return (first.float() - second.float()).abs().flatten(1).mean(1)


def test_the_plain_resize_is_torchvisions(root):
    config = settings(root, image_size=50)
    images = open_dataset(config, "val")
    expected = through(transforms.Resize((50, 50)), root, images)
    assert torch.equal(load_all(images, config).images, expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "fraction"), [(32, 0.875), (57, 0.95), (64, 1.0)])
def test_the_centre_crop_is_timms(size, fraction, interpolation, root):
    crop = {"eval_crop": "center", "crop_fraction": fraction, "interpolation": interpolation}
    config = settings(root, image_size=size, **crop)
    images = open_dataset(config, "val")
    timms = create_transform(size, crop_pct=fraction, interpolation=interpolation, normalize=False)
    expected = through(lambda image: timms(image).permute(1, 2, 0).numpy(), root, images)
    assert torch.equal(load_all(images, config).images, expected)


@pytest.mark.parametrize(
    ("trained_on", "size"),
    [("center", 36), ("random", 36), ("resize", (36, 36)), ("window", (36, 36))],
)
def test_ten_crops_are_torchvisions_of_a_picture_shaped_as_in_training(root, trained_on, size):
    config = settings(root, train_crop=trained_on)
    images = open_dataset(config, "val")
    ten = transforms.Compose([transforms.Resize(size), transforms.TenCrop(32)])
    assert torch.equal(load_all(images, config, "ten_crop").images, through(ten, root, images))


def test_random_crops_are_distributed_like_torchvisions():
    view = View("random", 32, "bilinear", crop_fraction=1, min_crop_area=0.08, flip=True)
    plans = [view.plan(500, 375, sample_bits(0, 0, index)) for index in range(3000)]
    torch.manual_seed(0)
    blank, get = Image.new("L", (500, 375)), transforms.RandomResizedCrop.get_params
    theirs = np.array([get(blank, [0.08, 1], [3 / 4, 4 / 3]) for _ in plans])[:, [1, 0, 3, 2]]
    ours = np.array([plan.box for plan in plans])

    assert (ours[:, :2] + ours[:, 2:] <= (500, 375)).all()
    quartiles = [np.percentile(boxes, [25, 50, 75], axis=0) for boxes in (ours, theirs)]
    np.testing.assert_allclose(*quartiles, atol=12)
    assert np.mean([plan.windows[0].mirrored for plan in plans]) == pytest.approx(0.5, abs=0.03)
    assert view.plan(1000, 3, sample_bits(0, 0, 0)).box == (498, 0, 4, 3)


def test_flips_mirror_some_training_images_and_no_others(root):
    config = settings(root, flip=True)
    images = open_dataset(config, "train")
    plain, flipped = (load_all(images, config, view).images for view in ("eval", "train"))
    mirrored = differences(flipped, plain.flip(2)) == 0
    assert torch.equal(differences(flipped, plain) == 0, ~mirrored)
    assert 0 < mirrored.sum() < len(images)


@both_loaders
@pytest.mark.parametrize("workers", [0, 2])
def test_a_crop_depends_on_seed_epoch_and_index_alone(loader, workers, root):
    config = settings(root, loader=loader, **AUGMENTED)
    images = open_dataset(config, "train")
    by_epoch = [load_all(images, config, "train", epoch, seed=5).images for epoch in range(2)]
    assert differences(*by_epoch).min() > 0
    assert differences(by_epoch[0], load_all(images, config, "train", seed=6).images).min() > 0

    rng = np.random.default_rng(0)
    sizes = [3, 0, 150, 1, 0, 0, 20, 7]
    requests = [Request(n % 2, rng.integers(0, 20, size)) for n, size in enumerate(sizes)]
    config = settings(root, loader=loader, workers=workers, **AUGMENTED)
    random_state = torch.get_rng_state()
    with load(images, iter(requests), config, view="train", seed=5) as batches:
        for (epoch, indices), batch in zip(requests, batches, strict=True):
            assert batch.indices.tolist() == indices.tolist()
            assert batch.labels.tolist() == images.labels[indices].tolist()
            assert (batch.images.dtype, batch.labels.dtype) == (torch.uint8, torch.int64)
            assert torch.equal(batch.images, by_epoch[epoch][indices])
    assert torch.equal(torch.get_rng_state(), random_state)


@both_loaders
def test_two_endless_streams_can_be_open_at_once(loader, root):
    config = settings(root, loader=loader, workers=1)
    images = open_dataset(config, "train")
    epochs = itertools.count()
    endless = (Request(epoch, np.arange(4)) for epoch in epochs)
    with load(images, endless, config, view="train") as batches:
        first = next(batches)
        assert torch.equal(load_all(images, config).images[:4], first.images)
        assert torch.equal(next(batches).images, first.images)
    assert 2 < next(epochs) < 10  # read ahead, but not far


def odd_files():
    """Each file, and the picture that it should decode to."""
    picture = write.picture((200, 90, 40), (60, 45), np.random.default_rng(0))
    grey, rotated = picture.convert("L"), Image.Exif()
    rotated[0x0112] = 6
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    return {
        "cmyk": (write.encoded(picture.convert("CMYK")), picture),
        "grey": (write.encoded(grey), grey),
        "png": (write.encoded(picture.convert("RGBA"), "PNG"), picture),
        "palette": (write.encoded(picture.quantize(), "PNG", transparency=b"\x80"), picture),
        "16 bits": (write.encoded(deep, "PNG"), grey),
        "progressive": (write.encoded(picture, progressive=True), picture),
        "rotated": (write.encoded(picture, exif=rotated), picture),
        "broken exif": (write.encoded(picture, exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff"), picture),
        "broken xmp": (write.encoded(picture, xmp=b"<x:xmpmeta \xff\xfe"), picture),
        "trailing bytes": (write.encoded(picture) + b"\0" * 9, picture),
    }


@both_loaders
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_odd_files_decode_to_rgb(loader, tmp_path):
    files = odd_files()
    write.write_files(tmp_path / "val/a", [(f"{k}.JPEG", file) for k, (file, _) in files.items()])
    config = settings(tmp_path, loader=loader, as_viewed=False)
    images = open_dataset(config, "val")
    batch = load_all(images, config)

    assert batch.unreadable == []
    for name, pixels in zip(names(images), batch.images, strict=True):
        picture = files[name[len("a/") : -len(".JPEG")]][1].convert("RGB")
        expected = np.asarray(picture.resize((32, 32), Image.Resampling.BILINEAR), float)
        assert np.abs(pixels.numpy() - expected).mean() < 4, name


def without_tables(jpeg):
    """A whole header and a proper end, but nothing that a decoder can use."""
    return jpeg.replace(b"\xff\xdb", b"\xff\xe5")


DAMAGE = {
    "empty": lambda _: b"",
    "truncated": lambda jpeg: jpeg[:-150],
    "stray marker": lambda jpeg: jpeg[:-100] + b"\xff\x85" + jpeg[-98:],
    "web page": lambda _: b"<html>404</html>",
    "undecodable": without_tables,
}


@both_loaders
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_and_the_rest_go_on(loader, damage, root):
    config = settings(root, loader=loader, workers=1 if damage == "undecodable" else 0)
    images = open_dataset(config, "val")
    whole = load_all(images, config).images
    path = root / "val" / images.name(5)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))

    requests = [Request(0, np.array(indices)) for indices in ([4, 5, 6], [5], [7, 8])]
    with load(images, requests, config, view="eval") as batches:
        mixed, only_bad, after = batches
    assert [(bad.index, bad.name) for bad in mixed.unreadable] == [(5, images.name(5))]
    assert mixed.unreadable == only_bad.unreadable == load_all(images, settings(root)).unreadable
    assert mixed.indices.tolist() == [4, 6]
    assert differences(mixed.images, whole[[4, 6]]).max() < 1
    assert only_bad.images.shape == (0, 32, 32, 3)
    assert torch.equal(after.images, whole[[7, 8]])


@needs_dali
@pytest.mark.parametrize(
    ("view", "changes"),
    [
        ("eval", {"image_size": 100}),
        ("eval", {"eval_crop": "center"}),
        ("eval", {"eval_crop": "center", "image_size": 64, "interpolation": "bicubic"}),
        ("train", AUGMENTED),
        ("ten_crop", {}),
        ("ten_crop", {"train_crop": "random"}),
    ],
)
def test_dali_is_within_a_grey_level_of_the_torch_loader(view, changes, tmp_path):
    root = write.original_tars(tmp_path / "set", write.small_set(val_per_class=18))
    images = open_dataset(settings(root), "val")
    plain = load_all(images, settings(root, **changes), view)
    dali = load_all(images, settings(root, loader="dali", workers=2, **changes), view)

    assert dali.indices.tolist() == list(range(72))
    assert torch.equal(dali.labels, plain.labels)
    assert differences(dali.images, plain.images).max() < 1
    assert not torch.equal(dali.images, plain.images)  # or Pillow did DALI's work


def test_without_dali_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    check_loader(settings(None))
    with pytest.raises(UserError, match=r"pip install '\.\[dali-cuda13\]'"):
        check_loader(settings(None, loader="dali"))
