"""Vectors in an .npz file, and the files of Letter and MNIST."""

import gzip
import struct

import numpy as np
import pytest

from dndfnet.cli.settings import run_config
from dndfnet.data.loading import Request, load
from dndfnet.data.sets import open_images
from dndfnet.errors import UserError
from tests.helpers import refusal, report, succeed, vector_arrays, write_vectors

ARRAYS = vector_arrays()


def samples(*overrides, split="train"):
    """The rows and their classes, in the order of the file."""
    config = run_config(overrides).data
    found = open_images(config, split)
    with load(found, [Request(0, np.argsort(found.index.offsets))], config, view="eval") as batches:
        batch = next(batches)
    return batch.images.numpy(), [found.classes[label] for label in batch.labels]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (lambda x: x, lambda y: y),
        (np.asfortranarray, lambda y: y.astype(float)[:, None]),
        (lambda x: x.astype(">f2"), lambda y: y.astype(str)),
        (lambda x: (9 * x).astype(np.int16), lambda y: y.astype("S1")),
        (lambda x: x > 0, lambda y: y.astype(np.uint8)),
    ],
)
def test_rows_and_labels_of_any_type_are_read_as_they_were_saved(tmp_path, save, rows, labels):
    arrays = {key: (rows if key[0] == "x" else labels)(array) for key, array in ARRAYS.items()}
    save(tmp_path / "v.npz", **arrays)
    x, y = samples(f"data.root={tmp_path}/v.npz")
    np.testing.assert_array_equal(x, arrays["x_train"].astype(np.float32))
    assert y == [str(label) for label in ARRAYS["y_train"]]


def with_value(value):
    rows = ARRAYS["x_train"].copy()
    rows[7, 3] = value
    return rows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": with_value(np.nan)}, "has nan in row 7, column 3"),
        ({"x_train": with_value(1e300)}, "not finite in float32"),
        ({"x_train": np.array([np.ones(2), np.ones(3)], object)}, "Ragged rows"),
        ({"y_val": ARRAYS["y_val"].astype(object)}, "pickled Python objects"),
        ({"x_train": ARRAYS["x_train"].astype(str)}, "Save real numbers"),
        ({"x_train": np.ones((200, 3, 4))}, "one row a sample"),
        ({"y_train": ARRAYS["y_train"][1:]}, "has shape [199], for 200 rows"),
        ({"y_train": ARRAYS["y_train"] / 3}, "neither whole numbers nor text"),
        ({"y_val": ARRAYS["y_val"] + 1}, "differ from the run's: it has 4"),
        ({"x_val": ARRAYS["x_val"][:, :5]}, "vectors of 5 values, and the run trains on vectors"),
    ],
)
def test_bad_arrays_are_named_before_anything_is_written(tmp_path, changes, message):
    root = write_vectors(tmp_path / "v.npz", **changes)
    assert message in refusal("train", "experiment=probe", root, f"run_dir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_a_file_that_lacks_arrays_or_is_cut_short_is_named(tmp_path):
    np.savez(file := tmp_path / "v.npz", x_train=ARRAYS["x_train"], labels=ARRAYS["y_train"])
    with pytest.raises(UserError, match="lacks y_train, x_val, y_val; it has x_train, labels"):
        samples(f"data.root={file}")
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(UserError, match="is damaged"):
        samples(f"data.root={file}")


def test_one_changed_value_changes_the_fingerprint(tmp_path):
    def fingerprint(**changes):
        root = write_vectors(tmp_path / "v.npz", **changes)
        return open_images(run_config([root]).data, "train").fingerprint

    assert fingerprint() == fingerprint() != fingerprint(x_train=with_value(0.5))


@pytest.fixture(scope="module")
def letter_lines():
    random = np.random.default_rng(0)
    labels = np.arange(20_000) % 26
    values = (
        random.integers(14, size=(26, 16))[labels] + random.integers(3, size=(20_000, 16))
    ).tolist()
    return [",".join([chr(65 + y), *map(str, row)]) for y, row in zip(labels, values, strict=True)]


def test_letter_is_split_as_published_and_reported_beside_table_1(tmp_path, letter_lines):
    file = tmp_path / "letter-recognition.data"
    file.write_bytes(("\r\n".join(letter_lines) + "\r\n\r\n").encode("utf-8-sig"))
    x, y = samples("experiment=letter", f"data.root={tmp_path}", split="val")
    assert [
        ",".join([c, *map(str, row)]) for c, row in zip(y, x.astype(int), strict=True)
    ] == letter_lines[16_000:]

    smaller = ["forest.trees=2", "forest.depth=6", "train.epochs=2", "evaluate=true", "device=cpu"]
    succeed("train", "experiment=letter", f"data.root={file}", *smaller, f"run_dir={tmp_path}/run")
    result = report(tmp_path / "run")
    assert result["comparable"] and result["top1_error"] < 20
    assert "top-1 error" in result["verdict"] and "beside the published 2.92%" in result["verdict"]
    assert result["runs"][0]["departures"]["train.optimizer"] == {
        "ours": "adamw",
        "published": "rprop",
    }
    assert "7.84" not in (tmp_path / "run/eval/report.md").read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [*lines[:4], "T,2,8", *lines[5:]], "Line 5 of"),
        (lambda lines: [*lines[:4], lines[4] + "99", *lines[5:]], "Line 5 of"),
        (lambda lines: lines[:-1], "has 19,999 samples"),
    ],
)
def test_a_damaged_letter_file_is_named(tmp_path, letter_lines, damage, message):
    (tmp_path / "letter.data").write_text("\n".join(damage(letter_lines)))
    with pytest.raises(UserError, match=message):
        samples("experiment=letter", f"data.root={tmp_path}/letter.data")


def write_idx(folder, name="{}-idx{}-ubyte", encode=bytes):
    """Each image's brightest row is its class."""
    labels = np.arange(60, dtype=np.uint8) % 3
    images = np.random.default_rng(0).integers(99, size=(60, 28, 28), dtype=np.uint8)
    images[range(60), 5 + 7 * labels] = 255
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        for kind, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            file = folder / name.format(f"{split}-{kind}", array.ndim)
            file.write_bytes(encode(header + array.tobytes()))
    return images, labels


@pytest.mark.parametrize(
    ("place", "name", "encode"),
    [(".", "{}-idx{}-ubyte.gz", gzip.compress), ("MNIST/raw", "{}.idx{}-ubyte", bytes)],
)
def test_idx_files_are_read_exactly_and_refused_when_cut(tmp_path, place, name, encode):
    images, labels = write_idx(tmp_path / place, name, encode)
    x, y = samples("experiment=mnist", f"data.root={tmp_path}")
    np.testing.assert_array_equal(x, images[..., None].repeat(3, -1))
    assert y == labels.astype(str).tolist()
    file = tmp_path / place / name.format("train-images", 3)
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(UserError, match="cut short or damaged"):
        samples("experiment=mnist", f"data.root={tmp_path}")


def test_without_a_root_lenet_learns_on_torchvision_s_copy(tmp_path):
    write_idx(tmp_path / "MNIST/raw")  # with these in place, torchvision downloads nothing
    smaller = ["train.batch_size=10", "train.epochs=4", "evaluate=true", "device=cpu"]
    succeed(
        "train",
        "experiment=mnist",
        f"data.cache_dir={tmp_path}",
        *smaller,
        f"run_dir={tmp_path}/run",
    )
    result = report(tmp_path / "run")
    assert result["top1_error"] < 10
    assert "not comparable with the published 0.7%" in result["verdict"]
