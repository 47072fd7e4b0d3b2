"""Vectors in an .npz file, and the files of Letter and MNIST."""

import gzip
import io
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from dndfnet.data.loading import Request, load
from dndfnet.data.splits import open_dataset
from dndfnet.errors import UserError
from dndfnet.evaluation import published
from dndfnet.launch.settings import run_config
from tests.helpers import cautions, refusal, report, succeed, vector_arrays, write_vectors

ARRAYS = vector_arrays()


def samples(*overrides, split="train"):
    """The rows and their classes, in the order of the file."""
    config = run_config(overrides).data
    found = open_dataset(config, split)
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
        return open_dataset(run_config([root]).data, "train").fingerprint

    assert fingerprint() == fingerprint() != fingerprint(x_train=with_value(0.5))


@pytest.fixture(scope="module")
def letter_lines():
    random = np.random.default_rng(0)
    labels = np.arange(20_000) % 26
    values = (
        random.integers(14, size=(26, 16))[labels] + random.integers(3, size=(20_000, 16))
    ).tolist()
    return [",".join([chr(65 + y), *map(str, row)]) for y, row in zip(labels, values, strict=True)]


def table(heading, spell, ending="\n"):
    def text(lines):
        rows = (spell(number, *line.split(",")) for number, line in enumerate(lines))
        return ending.join([*heading, *(",".join(map(str, row)) for row in rows), ""]).encode()

    return text


def zipped(lines):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("letter-recognition.names", "1. Title")
        archive.writestr("letter-recognition.data", "\n".join(lines))
    return content.getvalue()


def in_parquet(columns):
    parquet.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


def letter_parquet(lines):
    labels, *columns = zip(*(line.split(",") for line in lines), strict=True)
    numbers = {f"x{n}": np.array(column, int) for n, column in enumerate(columns)}
    return in_parquet(numbers | {"class": pa.array(labels).dictionary_encode()})


ATTRIBUTES = ",".join(f"x{n}bar" for n in range(16))
COUNTING = ",".join(map(str, range(17)))
ARFF = ["% 20000 of 16", "@relation letter", "@attribute 'class' { A, B }", "@data"]
NUMBERED = table([f"{ATTRIBUTES},target"], lambda _, y, *x: [*x, ord(y) - 64])
LETTER_COPIES = {
    "letter-recognition.data": table([], lambda _, *row: row),
    "letter+recognition.zip": zipped,
    "letter_excel.csv": table([f"\ufeffletter,{ATTRIBUTES}"], lambda _, *row: row, "\r\n"),
    "letter_floats.csv": table([COUNTING], lambda _, y, *x: [y, *map(float, x)]),
    "letter_r.csv": table([f'"",lettr,{ATTRIBUTES}'], lambda n, y, *x: [f'"{n}"', f'"{y}"', *x]),
    "letter.arff": lambda lines: table(ARFF, lambda _, y, *x: [*x, y])(lines) + b"%\n%\n",
    "letter.csv.gz": lambda lines: gzip.compress(NUMBERED(lines), 1),
    "letter.pq": letter_parquet,
}


@pytest.mark.parametrize("name", LETTER_COPIES)
def test_each_copy_of_letter_is_split_as_published(tmp_path, letter_lines, name):
    (tmp_path / name).write_bytes(LETTER_COPIES[name](letter_lines))
    root = tmp_path / name if name.endswith(".zip") else tmp_path
    x, y = samples("experiment=letter", f"data.root='{root}'", split="val")
    found = [",".join([c, *map(str, row)]) for c, row in zip(y, x.astype(int), strict=True)]
    assert found == letter_lines[16_000:]


def test_letter_is_comparable_only_with_the_papers_test_rows(tmp_path, letter_lines, monkeypatch):
    (file := tmp_path / "letter-recognition.data").write_text("\n".join(letter_lines))
    data = run_config(["experiment=letter", f"data.root={file}"]).data
    ours = replace(published.LETTER, digests=(published.contents_of(open_dataset(data, "val")),))
    monkeypatch.setattr(published, "LETTER", ours)
    file.write_text("\n".join(letter_lines[:16_000] + letter_lines[:15_999:-1]))  # the same split

    smaller = ["forest.trees=2", "forest.depth=6", "train.epochs=2", "evaluate=true", "device=cpu"]
    succeed("train", "experiment=letter", f"data.root={file}", *smaller, f"run_dir={tmp_path}/run")
    result = report(tmp_path / "run")
    assert result["comparable"] and result["top1_error"] < 20
    assert "top-1 error" in result["verdict"] and "beside the published 2.92%" in cautions(result)
    assert result["runs"][0]["departures"]["train.optimizer"] == {
        "ours": "adamw",
        "published": "rprop",
    }
    assert "7.84" not in (tmp_path / "run/eval/report.md").read_text()

    file.write_text("\n".join(letter_lines[26:] + letter_lines[:26]))
    other = ["head=softmax", "train.epochs=1", "evaluate=true", "device=cpu"]
    succeed("train", "experiment=letter", f"data.root={file}", *other, f"run_dir={tmp_path}/b")
    assert "not comparable with the published 2.92%" in cautions(report(tmp_path / "b"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [*lines[:4], "T,2,8", *lines[5:]], "Line 5 of"),
        (lambda lines: [*lines[:4], lines[4] + "99", *lines[5:]], "Line 5 of"),
        (lambda lines: [lines[0][:20], *lines[1:]], "Line 1 of"),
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
    for split, own in (("train", images), ("t10k", images[..., ::-1])):
        for kind, array in (("images", own), ("labels", labels)):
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


def test_idx_files_are_found_in_folders_of_their_own(tmp_path):
    _, labels = write_idx(tmp_path, "{}.idx{}-ubyte")
    for file in [*tmp_path.iterdir()]:
        (folder := tmp_path / file.name.replace(".", "-")).mkdir()
        file.rename(folder / file.name)
    assert samples("experiment=mnist", f"data.root={tmp_path}")[1] == labels.astype(str).tolist()


def mnist_table(images, labels, heading="", class_first=True):
    columns = [labels[:, None], images.reshape(len(images), -1)][:: 1 if class_first else -1]
    np.savetxt(text := io.BytesIO(), np.hstack(columns), "%d", ",", header=heading, comments="")
    return text.getvalue()


def mnist_pictures(images, labels):
    def png(image):
        Image.fromarray(image).save(content := io.BytesIO(), "png")
        return {"bytes": content.getvalue(), "path": None}

    return in_parquet({"image": [*map(png, images)], "label": labels.astype(int)})


@pytest.mark.parametrize("source", ["keras", "keras's folder", "kaggle", "hugging face", "openml"])
def test_each_copy_of_mnist_is_the_same_data_set(tmp_path, monkeypatch, source):
    images, labels = write_idx(tmp_path / "idx")
    root = tmp_path
    if source.startswith("keras"):
        arrays = {"x_train": images[::-1], "y_train": labels[::-1]}
        np.savez(tmp_path / "mnist.npz", x_test=images, y_test=labels, **arrays)
        root = tmp_path / "mnist.npz" if source == "keras" else root
    elif source == "kaggle":
        (root / "mnist_train.csv").write_bytes(mnist_table(images[::-1], labels[::-1]))
        (root / "mnist_test.csv").write_bytes(mnist_table(images, labels, "label,1x1,1x2"))
    elif source == "hugging face":
        for part, order in (("train", slice(None, None, -1)), ("test", slice(None))):
            content = mnist_pictures(images[order], labels[order])
            (root / f"{part}-00000-of-00001.parquet").write_bytes(content)
    else:
        monkeypatch.setattr("dndfnet.data.finding.arrays.mnist._SAMPLES", 120)
        monkeypatch.setattr("dndfnet.data.finding.arrays.mnist._TRAINING", 60)
        both = (np.concatenate([each[::-1], each]) for each in (images, labels))
        (root := root / "mnist_784.arff").write_bytes(mnist_table(*both, "@data", False))
    for split, step in (("train", -1), ("val", 1)):
        x, y = samples("experiment=mnist", f"data.root={root}", split=split)
        np.testing.assert_array_equal(x[..., 0], images[::step])
        assert y == labels[::step].astype(str).tolist()


def test_copies_of_mnist_that_cannot_be_used_are_named(tmp_path):
    images, labels = write_idx(tmp_path / "idx")
    np.savez(tmp_path / "mnist.npz", x_train=images / 255, y_train=labels, x_test=images)
    (tmp_path / "train.csv").write_bytes(mnist_table(images, labels))
    (tmp_path / "mnist.pkl.gz").touch()
    for name, message in {
        "mnist.npz": "x_train in .* is not integers from 0 to 255",
        "train.csv": "has 60 samples. Give data.root as the folder",
        "mnist.pkl.gz": "no train images with labels",
    }.items():
        with pytest.raises(UserError, match=message):
            samples("experiment=mnist", f"data.root={tmp_path / name}")


@pytest.mark.parametrize("content", ["", "\ufeff\r\n", "cat\n"])
def test_a_list_of_too_few_classes_is_named(tmp_path, content):
    (file := tmp_path / "mine.txt").write_text(content)
    with pytest.raises(UserError, match=r"mine\.txt"):
        run_config([f"data.classes={file}"])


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
    assert "not comparable with the published 0.7%" in cautions(result)
