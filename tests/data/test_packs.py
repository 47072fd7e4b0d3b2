"""A pack gives exactly what the files give, or says why it cannot."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from dndfnet.data.decoding import batches
from dndfnet.data.packs import writing as packing
from dndfnet.data.packs.writing import write_pack
from dndfnet.data.splits import open_dataset
from dndfnet.errors import UserError
from dndfnet.files import locked
from tests.data import layout_writers as write
from tests.data.helpers import load_all, names, settings


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pack"


def assert_same(root, out, splits=("train", "val"), **changes):
    for split in splits:
        view = "train" if split == "train" else "eval"
        configs = settings(root, **changes), settings(out, **changes)
        files, packed = (open_dataset(config, split) for config in configs)
        expected, batch = load_all(files, configs[0], view), load_all(packed, configs[1], view)
        assert (packed.classes, packed.fingerprint) == (files.classes, files.fingerprint)
        assert names(packed) == names(files)
        assert torch.equal(batch.images, expected.images)
        assert torch.equal(batch.labels, expected.labels)
        assert batch.unreadable == expected.unreadable


@pytest.mark.parametrize("layout", write.LAYOUTS)
def test_a_pack_of_any_layout_equals_its_source(layout, data, tmp_path, out):
    root = write.LAYOUTS[layout](tmp_path / "set", data)
    write_pack(settings(root, eval_crop="center"), out)
    assert_same(root, out, eval_crop="center", flip=True)


def test_unreadable_images_stay_named(root, out):
    next((root / "train").rglob("*.JPEG")).write_bytes(b"")
    pack = write_pack(settings(root, workers=2), out)
    assert list(pack.manifest.parts["train"].unreadable.values()) == ["the file is empty"]
    assert_same(root, out, workers=1)


def test_a_packed_subset_keeps_its_holdout(root, out):
    subset = {"first_classes": 3, "holdout_per_class": 2, "train_per_class": 1}
    pack = write_pack(settings(root, **subset), out)
    assert pack.manifest.parts["train"].shape == (9, 32, 32, 3)
    assert_same(root, out, ("train", "holdout", "val"), **subset)


def test_validation_images_can_be_packed_alone(root, out):
    write_pack(settings(root / "val"), out)
    assert_same(root, out, ["val"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_size": 48}, "made with data.image_size=32, but this run has data.image_size=48"),
        ({"train_crop": "random"}, "data.train_crop=center, .* has data.train_crop=random"),
        ({"interpolation": "bicubic"}, "data.interpolation=bilinear"),
        ({"crop_fraction": 0.9}, "data.crop_fraction=0.875"),
    ],
)
def test_other_settings_than_the_packs_are_refused(changes, message, root, out):
    write_pack(settings(root, train_crop="center"), out)
    with pytest.raises(UserError, match=message):
        open_dataset(settings(out, **{"train_crop": "center"} | changes), "train")


def test_ten_crops_need_the_original_files(root, out):
    write_pack(settings(root), out)
    with pytest.raises(UserError, match=r"data\.val_root"):
        load_all(open_dataset(settings(out), "val"), settings(out), "ten_crop")


def test_random_crops_can_be_packed_only_from_images_of_one_size(root, out):
    with pytest.raises(UserError, match="not all of one size"):
        write_pack(settings(root, train_crop="random"), out)
    rng = np.random.default_rng(0)
    for path in (root / "train").rglob("*.JPEG"):
        path.write_bytes(write.encoded(write.picture((99, 99, 99), (50, 40), rng)))
    write_pack(settings(root, train_crop="random"), out)
    assert_same(root, out, train_crop="random", flip=True)


def test_an_interrupted_pack_is_refused_and_then_continued(data, tmp_path, out, monkeypatch):
    root = write.original_tars(tmp_path / "set", data)
    decoded, render = [], batches.render

    def interrupted_once(job, pixels):
        decoded.append(len(pixels))
        if len(decoded) == 3:
            decoded[-1] = 0
            raise KeyboardInterrupt
        return render(job, pixels)

    with monkeypatch.context() as patch:
        patch.setattr(batches, "render", interrupted_once)
        patch.setattr(packing, "_BYTES_A_REQUEST", 10_000)
        with pytest.raises(KeyboardInterrupt):
            write_pack(settings(root), out)
        assert 0 < sum(decoded) < len(data.train)
        with pytest.raises(UserError, match="unfinished"):
            open_dataset(settings(out), "train")
        for _ in ("continued", "nothing left to do"):
            write_pack(settings(root), out)
    assert sum(decoded) == len(data.train) + len(data.val)
    assert_same(root, out)


def test_nothing_that_is_in_the_way_is_overwritten(root, out):
    write_pack(settings(root), out)
    for config, folder, message in [
        (settings(root), root, "is not a pack"),
        (settings(root, image_size=40), out, "other settings"),
        (settings(root, first_classes=2), out, "other images"),
        (settings(out), out, "decoded already"),
    ]:
        with pytest.raises(UserError, match=message):
            write_pack(config, folder)
    with locked(out / ".lock"), pytest.raises(UserError, match="Another process"):
        write_pack(settings(root), out)
    assert_same(root, out)


@pytest.fixture
def fill_disk(monkeypatch, tmp_path):
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    return lambda: monkeypatch.setattr(shutil, "disk_usage", lambda _: full)


def test_space_is_checked_before_anything_is_written(root, out, fill_disk):
    fill_disk()
    with pytest.raises(UserError, match=r"needs .* GB, and .* free"):
        write_pack(settings(root), out)
    assert [path for path in out.iterdir() if path.stat().st_size and path.name != ".lock"] == []


@pytest.mark.parametrize("name", ["train.npy", "train.index.npz", "dndfnet-pack.json"])
def test_a_pack_copied_in_part_is_refused(name, root, out):
    write_pack(settings(root), out)
    os.truncate(out / name, (out / name).stat().st_size // 2)
    fault = "damaged" if name.endswith(".json") else "missing or damaged"
    with pytest.raises(UserError, match=f"{name} is {fault}"):
        open_dataset(settings(out), "train")


def test_a_newer_format_is_refused(root, out):
    write_pack(settings(root), out)
    (out / "dndfnet-pack.json").write_text(json.dumps({"format_version": 2, "new": True}))
    with pytest.raises(UserError, match="Upgrade dndfnet"):
        open_dataset(settings(out), "train")


def test_a_pack_of_format_1_still_opens():
    config = settings(Path(__file__).with_name("pack-format-1"))
    images = open_dataset(config, "val")
    batch = load_all(images, config)
    assert [write.class_seen_in(image) for image in batch.images] == list(images.classes)
    assert [(bad.name, bad.reason) for bad in batch.unreadable] == [
        ("n01440764/empty.JPEG", "the file is empty")
    ]


def test_the_fingerprints_recipe_never_changes(tmp_path):
    """Runs and packs store fingerprints, so a new recipe would orphan them."""
    write.write_files(tmp_path / "val", [("a/One.jpg", b"1"), ("b/two_n01440764.png", b"22")])
    assert open_dataset(settings(tmp_path), "val").fingerprint == "11ff801d9f260e369302a346846ef164"


def test_the_ranks_of_a_node_share_one_staged_copy(root, out, tmp_path):
    write_pack(settings(root), out)
    expected = load_all(open_dataset(settings(out), "train"), settings(out)).images
    config = settings(out, stage_dir=tmp_path / "local")
    with ThreadPoolExecutor(3) as ranks:
        opened = list(ranks.map(lambda _: open_dataset(config, "train"), range(3)))
    (copy,) = (tmp_path / "local").glob("*.npy")
    written = copy.stat().st_mtime_ns
    opened.append(open_dataset(config, "train"))

    shutil.rmtree(out)
    assert copy.stat().st_mtime_ns == written
    assert all(torch.equal(load_all(images, config).images, expected) for images in opened)


def test_without_room_to_stage_the_pack_is_read_in_place(root, out, tmp_path, fill_disk, caplog):
    write_pack(settings(root), out)
    fill_disk()
    assert_same(root, out, stage_dir=tmp_path / "local")
    assert "Cannot copy to data.stage_dir" in caplog.text
