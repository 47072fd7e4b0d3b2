"""No file that bears on the labels or the choice of images is passed over in silence."""

import pytest

from dndfnet.data.finding.layouts.class_lists import read_class_list
from dndfnet.data.splits import open_dataset
from dndfnet.errors import UserError
from tests.data import layout_writers as write
from tests.data.helpers import labels_by_stem, settings


def lines(samples, form):
    rows = (
        form.format(file=s.file, stem=s.stem, label=s.label, number=int(s.label[1:]) % 97)
        for s in samples
    )
    return "\n".join(rows) + "\n"


def corrected(samples, count):
    """The first few get the next class."""
    classes = sorted({sample.label for sample in samples})
    following = dict(zip(classes, classes[1:] + classes[:1], strict=True))
    changed = [write.Sample(s.stem, following[s.label], s.jpeg) for s in samples[:count]]
    return [*changed, *samples[count:]]


@pytest.fixture
def said(caplog):
    def on_opening(root):
        caplog.clear()
        for split in ("train", "val"):
            open_dataset(settings(root), split)
        return caplog.text

    return on_opening


@pytest.mark.parametrize("layout", write.LAYOUTS)
def test_a_list_of_some_images_is_named_even_if_it_comes_later(layout, data, tmp_path, said):
    root = write.LAYOUTS[layout](tmp_path / "set", data)
    assert "not followed" not in said(root)
    (root / "train.txt").write_text(lines(data.train[:8], "{file} {label}"))
    assert "train.txt lists 8 of the 20 images" in said(root)
    assert len(open_dataset(settings(root), "train")) == 20


@pytest.mark.parametrize("name", ["train.txt", "train.tsv", "train/train.csv", "info.csv"])
@pytest.mark.parametrize("form", ["{label}/{file} {number}", "{stem}", "train\\{label}\\{file}"])
def test_a_list_is_named_only_while_it_differs(name, form, data, root, said):
    (root / name).write_text(lines(data.train, form))
    assert not said(root)
    (root / name).write_text(lines(data.train[1:], form))
    assert f"{name} lists 19 of the 20 images" in said(root)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("val.csv", "{file},{label}"),
        ("val.csv", "{label};{stem};val"),
        ("val.txt", "{file} {number}"),
        ("LOC_val_solution.csv", "{stem},{label} 1 2 3 4"),
        ("val/val_annotations.txt", "{file}\t{label}\t{stem}"),
    ],
)
def test_corrected_labels_are_named(name, form, data, root, said):
    (root / name).write_text(lines(data.val, form))
    assert not said(root)
    (root / name).write_text(lines(corrected(data.val, 1), form))
    assert f"for 1 ({data.val[0].label}/{data.val[0].file})" in said(root)
    assert labels_by_stem(open_dataset(settings(root), "val")) == {
        s.stem: s.label for s in data.val
    }


def test_whole_classes_that_are_swapped_are_named(data, root, said):
    (root / "val.csv").write_text(lines(corrected(data.val, 12), "{file},{label}"))
    assert "differs from the class for 12" in said(root)


def test_a_few_corrections_beside_the_table_that_is_followed_are_named(data, tmp_path, said):
    root = write.tiny_imagenet(tmp_path / "set", data)
    (root / "val.csv").write_text(lines(corrected(data.val, 2)[:2], "{file},{label}"))
    assert "lists 2 of the 12 images, and has a column that differs" in said(root)


def test_images_of_one_name_are_told_apart_by_their_folders(data, tmp_path, said):
    names = [f"{split}/{c}/{n}.jpg" for split in ("train", "val") for c in "ab" for n in (1, 2)]
    root = write.write_files(tmp_path / "set", [(name, data.val[0].jpeg) for name in names])
    (root / "info.txt").write_text("\n".join(names))
    assert not said(root)
    (root / "info.txt").write_text("\n".join(names[1:]))
    text = said(root)
    assert "lists 3 of the 4 images" in text and f"{root}/val" not in text


@pytest.mark.parametrize("name", ["classes.txt", "wnids.txt"])
def test_a_list_of_some_classes_is_named(name, data, root, said):
    (root / name).write_text("\n".join(data.classes))
    assert not said(root)
    (root / name).write_text("\n".join(data.classes[:-1]))
    assert f"but not {data.classes[-1]}" in said(root)


@pytest.mark.parametrize(
    "name",
    [
        *("train.json", "val.xlsx", "train/train.lst", "classes.json", "train_test_split.txt"),
        *("val.txt", "annotations/train.json", "ImageSets/train.txt"),
    ],
)
def test_a_list_that_cannot_be_compared_is_named(name, root, said):
    write.write_files(root, [(name, b"1 0\n2 1\n")])
    folder, _, file = name.rpartition("/")
    assert (file if folder in ("", "train") else folder) in said(root)


def test_what_kaggle_ships_gets_no_warning(data, tmp_path, said):
    shipped = {
        "LOC_train_solution.csv": lines(data.train[:3], "{stem},{label} 1 2 3 4"),
        "LOC_synset_mapping.txt": "".join(f"{name} a thing, another\n" for name in data.classes),
        "LOC_sample_submission.csv": "ImageId,PredictionString\nILSVRC2012_test_00000001,x 1 2",
        "ILSVRC/ImageSets/CLS-LOC/train_cls.txt": lines(data.train, "{label}/{stem} 1"),
        "ILSVRC/Annotations/CLS-LOC/val/a.xml": "",
    }
    root = write.kaggle(tmp_path / "set", data)
    assert not said(write.write_files(root, [(k, v.encode()) for k, v in shipped.items()]))


@pytest.mark.parametrize("in_a_tar", [False, True])
@pytest.mark.parametrize("between", ["", "images/"])
def test_classes_in_groups_get_both_readings(in_a_tar, between, data, tmp_path, said):
    classes = [f"a/{between}abbey", f"a/{between}alley", f"b/{between}bar"]
    files = [(f"{name}/{n}.jpg", data.val[n].jpeg) for n, name in enumerate(classes)]
    for split in ("train", "val"):
        if in_a_tar:
            write.write_files(tmp_path / "set", [(f"{split}.tar", write.tar_of(files))])
        else:
            write.write_files(tmp_path / "set" / split, files)
    text = said(tmp_path / "set")
    assert "2 outer folders (a, b) were taken for the classes" in text
    assert f"3 inner folders ({', '.join(classes)})" in text


def labelled_by_a_table(root, data, labels):
    rows = "".join(f"{s.file},{label}\n" for s, label in zip(data.val, labels, strict=False))
    files = [*write.flat("val/", data.val[: len(labels)]), ("val.csv", rows.encode())]
    return open_dataset(settings(write.write_files(root, files)), "val")


@pytest.mark.parametrize("other", ["Sea lion", "sea lion.", "sea\xa0lion", "\uff53ea_lion"])
def test_two_spellings_of_a_label_are_named(other, data, tmp_path, caplog):
    labelled_by_a_table(tmp_path / "set", data, ["sea lion", other, "bee"])
    assert "differ only in case, spacing or punctuation" in caplog.text
    assert repr(other) in caplog.text and "'bee'" not in caplog.text


def test_labels_with_an_exponent_are_numbers(data, tmp_path):
    images = labelled_by_a_table(tmp_path / "set", data, ["0E+00", f"{2:.18e}", "1.1E+01"])
    assert list(labels_by_stem(images).values()) == ["0", "2", "11"]


@pytest.mark.parametrize("first", ["n0144076 tench", "\x1b[32mn01440764\x1b[0m"])
def test_a_damaged_first_id_is_not_taken_for_a_heading(first, tmp_path):
    (tmp_path / "ids.txt").write_text("\n".join([first, *write.WORDNET_IDS[1:]]))
    with pytest.raises(UserError, match="is not a class id"):
        read_class_list(tmp_path / "ids.txt")


@pytest.mark.parametrize("spelling", ["cafe\u0301 noir", "café\xa0noir"])
def test_a_listed_class_is_found_in_another_spelling(spelling, data, tmp_path):
    files = [(f"val/{name}/0.jpg", data.val[0].jpeg) for name in ("bee", "café noir", "dog")]
    config = settings(write.write_files(tmp_path / "set", files), classes=[spelling, "dog"])
    assert open_dataset(config, "val").classes == ("café noir", "dog")
