"""Copies of ImageNet as people really have them: each is read rightly, or something is said."""

import io
import pkgutil
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from dndfnet.data.decoding.crops import View
from dndfnet.data.decoding.rendering import render_picture
from dndfnet.data.decoding.storage import decode
from dndfnet.data.finding.class_names import class_names, imagenet_classes
from dndfnet.data.splits import image_files, open_dataset
from dndfnet.errors import UserError
from dndfnet.launch.settings import run_config
from dndfnet.models import timm_classifier
from dndfnet.models.timm_backbone import TimmBackbone
from tests.data import layout_writers as write
from tests.data.helpers import labels_by_stem, load_all, settings
from tests.data.layout_writers import SmallSet, in_class_folders, write_files
from tests.data.test_label_files import RESAVED
from tests.data.test_layouts import anonymous, fingerprints, truth
from tests.helpers import REPOSITORY, cautions, metrics, report, succeed

IDS = list(imagenet_classes())


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("imagenet21k_train/", "imagenet21k_val/"),
        ("train_blurred/", "val_blurred/"),
        ("TrainSet/", "ValSet/"),
        ("images/train/", "images/val/"),
        ("a/b/c/train/", "a/b/c/val/"),
        ("train/ILSVRC2012_img_train/", "val/val/"),
    ],
)
def test_splits_are_found_under_other_names_and_through_wrappers(train, val, data, root, tmp_path):
    files = in_class_folders(train, data.train) + in_class_folders(val, data.val)
    other = write_files(tmp_path / "set", [*files, ("about.txt", b"x")])
    assert fingerprints(other) == fingerprints(root)


def test_classes_whose_names_hold_a_splits_word_stay_classes(data, tmp_path):
    classes = ("bullet_train", "bus", "train_station", "val_gardena")
    root = write_files(tmp_path / "set", [(f"{c}/{c}.jpg", data.val[0].jpeg) for c in classes])
    assert open_dataset(settings(root, val_root=root), "train").classes == classes


def test_splits_under_names_that_say_nothing_do_not_become_classes(data, tmp_path):
    files = in_class_folders("fit/", data.train) + in_class_folders("check/", data.val)
    with pytest.raises(UserError, match="give the outer folders"):
        open_dataset(settings(write_files(tmp_path / "set", files), holdout_per_class=1), "train")


def test_a_wrapped_flat_folder_takes_kaggles_labels(data, tmp_path):
    kaggle = write.kaggle(tmp_path / "kaggle", data)
    root = write_files(tmp_path / "set", write.flat("val/ILSVRC2012_img_val/", data.val))
    shutil.copy(kaggle / "LOC_val_solution.csv", root)
    assert labels_by_stem(open_dataset(settings(root), "val", data.classes)) == truth(data.val)


def test_every_file_is_used_or_named(data, root, caplog):
    before, folder = len(open_dataset(settings(root), "train")), root / "train" / data.classes[0]
    for suffix, kind in {"jfif": "JPEG", "gif": "GIF", "avif": "AVIF"}.items():
        Image.new("RGB", (40, 40), "red").save(folder / f"more_{suffix}.{suffix}", kind)
    write_files(folder, [("a.heic", b"x"), ("b.mp4", b"x"), ("Thumbs.db", b"x")])
    write_files(root, in_class_folders("extra/", data.val))
    images = open_dataset(settings(root), "train")
    assert len(load_all(images, settings(root)).images) == before + 3
    assert f"2 in all: {data.classes[0]}/a.heic, {data.classes[0]}/b.mp4." in caplog.text
    assert "part of no split: extra/ (12 files)." in caplog.text


def test_a_run_of_the_first_release_goes_on_without_the_kinds_that_it_left_out(tmp_path):
    stored = REPOSITORY / "tests/release/format-1"
    pictures = shutil.copytree(stored / "pictures", tmp_path / "pictures")
    Image.new("RGB", (40, 40)).save(next(pictures.glob("train/*")) / "new.gif")
    run = shutil.copytree(stored / "paper", tmp_path / "run")
    assert "leaves out 1 image:" in succeed("train", f"run_dir={run}", f"data.root={pictures}")
    assert len(metrics(run)) == 4


def caffe(folder, data, order, flat_training=False):
    train = write.flat("train/", data.train) if flat_training else None
    lists = {
        "train.txt": [f"{s.label}/{s.file} {order.index(s.label)}" for s in data.train],
        "val.txt": [f"{s.file} {order.index(s.label)}" for s in data.val],
    }
    files = (train or in_class_folders("train/", data.train)) + write.flat("val/", data.val)
    return write_files(folder, files + [(n, "\n".join(rows).encode()) for n, rows in lists.items()])


@pytest.mark.parametrize("how", ["as it was", "tabs", *RESAVED])
def test_caffes_lists_are_read_by_the_numbering_of_train_txt(how, data, tmp_path):
    root = caffe(tmp_path / "set", data, data.classes[::-1])
    for path in root.glob("*.txt") if how != "as it was" else ():
        text = path.read_text().replace(" ", "\t") + "\n"
        path.write_bytes(RESAVED.get(how, str.encode)(text))
    assert labels_by_stem(open_dataset(settings(root), "val")) == truth(data.val)


def test_flat_folders_with_lists_of_numbers_and_names_with_spaces(data, tmp_path):
    files = [
        (f"{split}/photo {n}.jpg", data.val[n].jpeg) for split in ("train", "val") for n in (0, 1)
    ]
    files += [
        ("train.txt", b"photo 0.jpg 0\nphoto 1.jpg 1"),
        ("val.txt", b"photo 0.jpg 1\nphoto 1.jpg 0"),
    ]
    config = settings(write_files(tmp_path / "set", files))
    assert labels_by_stem(open_dataset(config, "train")) == {"photo 0": "0", "photo 1": "1"}
    assert labels_by_stem(open_dataset(config, "val")) == {"photo 0": "1", "photo 1": "0"}


@pytest.mark.parametrize(
    "folder_of",
    [
        lambda name: str(IDS.index(name)),
        lambda name: f"{IDS.index(name):04d}",
        lambda name: f"{name}_{class_names([name])[0]}",
        lambda name: imagenet_classes()[name],
        lambda name: class_names([name])[0].replace(" ", "_").title(),
    ],
    ids=["index", "padded index", "id and word", "description", "first word"],
)
@pytest.mark.parametrize("run_has_all", [True, False])
def test_a_folder_means_the_same_class_by_any_name(folder_of, run_has_all, data, tmp_path):
    samples = [s for s in data.val if s.label in data.classes[:3]]
    root = write_files(
        tmp_path / "set", [(f"{folder_of(s.label)}/{s.file}", s.jpeg) for s in samples]
    )
    images = open_dataset(settings(root), "val", IDS if run_has_all else data.classes[:3])
    assert labels_by_stem(images) == truth(samples)
    assert bool(images.assumptions) == folder_of(IDS[0]).isdecimal()


def with_list(folder, data, content):
    root = write.webdataset(folder, anonymous(data))
    (root / "classes.txt").write_bytes(content)
    return open_dataset(settings(root), "train").classes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_are_read_as_typed(encoding, data, tmp_path):
    names = ["Bär", "cat 🐱", "猫", "dog"]
    assert with_list(tmp_path / "set", data, "\r\n".join(names).encode(encoding)) == tuple(
        sorted(names)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Bär\ncat\ndog\nemu".encode("cp1252"), "another encoding than UTF-8"),
        (b"name\nbird\ncat\ndog\nemu", "5 lines .* 'name' is a heading"),
        (b"Tiere\nbird\ncat\ndog\nemu", "'Tiere' is a heading"),
    ],
)
def test_a_class_list_that_could_misname_is_refused(content, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        with_list(tmp_path / "set", data, content)


def test_remarks_in_a_class_list_are_skipped_and_many_spare_lines_named(data, tmp_path, caplog):
    names = ("bird", "cat", "dog", "emu")
    content = "\n".join(["# a", "# b", "#c", *names]).encode()
    assert with_list(tmp_path / "remarks", data, content) == names
    with_list(tmp_path / "titles", data, content.replace(b"#", b"title"))
    assert "Label 0 was taken for 'title a'" in caplog.text


def with_table(folder, data, classes, heading, row):
    """Validation image n is of classes[n], and has the row `row(n)`."""
    jpeg, numbers = data.val[0].jpeg, range(len(classes))
    files = [(f"train/{name}/t{name}.jpg", jpeg) for name in classes]
    files += [(f"val/v{n}.jpg", jpeg) for n in numbers]
    files += [("val.csv", "\n".join([heading, *map(row, numbers)]).encode())]
    found = labels_by_stem(open_dataset(settings(write_files(folder, files)), "val"))
    return [found[f"v{n}"] for n in numbers]


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("file,prediction,label", lambda n: f"v{n}.jpg,{IDS[0]},{IDS[n]}"),
        ("file,fold,label", lambda n: f"v{n}.jpg,{n % 2},{n}"),
        (",image,width,note,Class_ID", lambda n: f"{n},v{n}.jpg,64,,{n}"),
        ("target,file,fold", lambda n: f"{n},v{n}.jpg,0"),
        ("file,label,wnid", lambda n: f"v{n}.jpg,7,{IDS[n]}"),
    ],
)
def test_a_heading_says_which_column_is_the_class(heading, row, data, tmp_path):
    assert with_table(tmp_path / "set", data, IDS[:3], heading, row) == IDS[:3]


@pytest.mark.parametrize("cells", [lambda n: f"0,{n}", lambda n: f"{IDS[0]},{IDS[n]}"])
def test_two_columns_that_could_be_the_class_need_a_heading(cells, data, tmp_path):
    with pytest.raises(UserError, match=r"line 3: the class of v1\.jpg could be"):
        with_table(tmp_path / "set", data, IDS[:3], "file,a,b", lambda n: f"v{n}.jpg,{cells(n)}")


def test_labels_may_count_from_one_as_the_folders_do(data, tmp_path):
    classes = ["1", "2", "3"]
    assert with_table(tmp_path / "set", data, classes, "", lambda n: f"v{n}.jpg,{n + 1}") == classes


def test_a_sorted_order_that_belies_the_names_is_pointed_out(data, tmp_path, caplog):
    classes = [f"class_{n}" for n in range(12)]
    with_table(tmp_path / "set", data, classes, "", lambda n: f"v{n}.jpg,{n}")
    assert "So 2 is class_10" in caplog.text


@pytest.mark.parametrize("numbered", ["train", "val"])
def test_a_class_list_matches_numbered_folders_with_named_ones(numbered, data, tmp_path):
    names = ["emu", "cat", "dog"]
    folders = {"train": names, "val": names, numbered: ["0", "1", "2"]}
    files = [
        (f"{split}/{folder}/{name}.jpg", data.val[0].jpeg)
        for split in folders
        for folder, name in zip(folders[split], names, strict=True)
    ]
    root = write_files(tmp_path / "set", [*files, ("classes.txt", "\n".join(names).encode())])
    train, val = (labels_by_stem(open_dataset(settings(root), split)) for split in folders)
    assert val == train


def test_an_empty_class_folder_and_files_that_are_not_predicted_are_named(root, caplog):
    (root / "train/half_extracted").mkdir()
    open_dataset(settings(root), "train")
    assert "holding no image: half_extracted" in caplog.text
    (root / "val/photo.heic").touch()
    image_files([root / "val"])
    assert "photo.heic" in caplog.text


def test_an_empty_class_list_is_no_list(data, tmp_path):
    assert with_list(tmp_path / "set", data, b"\r\n") == ("0", "1", "2", "3")


@pytest.mark.parametrize("describe", [imagenet_classes().values, lambda: class_names(IDS)])
def test_imagenets_descriptions_in_a_class_list_are_its_classes(describe, data, tmp_path):
    root = write.webdataset(tmp_path / "set", anonymous(SmallSet(tuple(IDS), data.train, data.val)))
    (root / "classes.txt").write_text("\n".join(describe()))
    assert labels_by_stem(open_dataset(settings(root), "val", IDS)) == truth(data.val)


def test_a_file_of_class_ids_picks_a_subset(data, root, tmp_path):
    file = tmp_path / "my list.txt"
    file.write_bytes(f"\ufeffwnid\r\n{data.classes[2]}\r\n{data.classes[0]} tench\r\n".encode())
    config = run_config([f"data.root={root}", f"data.classes={file}"]).data
    assert open_dataset(config, "train").classes == (data.classes[0], data.classes[2])


@pytest.mark.parametrize(
    ("mode", "level", "kind"),
    [("I", 32896, "PPM"), ("I;16", 32768, "PNG"), ("I;16B", 32896, "TIFF"), ("F", 0.502, "TIFF")],
)
def test_mid_grey_is_128_at_any_depth(mode, level, kind):
    Image.new(mode, (4, 4), level).save(file := io.BytesIO(), kind)
    assert set(np.asarray(decode(file.getvalue())).ravel()) == {128}


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("fraction", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("size", [(91, 50), (47, 120)])
def test_each_crop_mode_gives_timms_pixels(mode, fraction, size):
    picture = write.picture((200, 90, 30), size, np.random.default_rng(0))
    options = {"crop_pct": fraction, "crop_mode": mode, "interpolation": "bicubic"}
    theirs = timm.data.create_transform(32, **options, normalize=False)(picture)
    fill = (124, 116, 104) if mode == "border" else (0, 0, 0)
    ours = render_picture(picture, View(mode, 32, "bicubic", fraction, 1, False, fill))
    assert np.array_equal(ours, theirs.permute(1, 2, 0))


@pytest.fixture
def model_folder(tmp_path, monkeypatch):
    """A timm model on disk, which always ranks ImageNet's classes in their own order."""
    monkeypatch.chdir(tmp_path)
    model = timm.create_model("test_resnet")
    model.pretrained_cfg |= {"crop_mode": "squash", "input_size": (3, 32, 32)}
    torch.nn.init.zeros_(model.fc.weight)
    model.fc.bias.data = -torch.arange(1000) / 100
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    return f"local-dir:{tmp_path / 'model'}"


def test_any_name_that_timm_takes_is_a_model(model_folder):
    assert TimmBackbone(model_folder, True, 1, 32, None).channels
    assert (
        timm_classifier.TimmClassifier(model_folder, 1000).preprocessing()["eval_crop"] == "squash"
    )


def test_imagenet_r_is_scored_among_its_own_classes(model_folder, data, tmp_path):
    ids = pkgutil.get_data("timm.data", "_info/imagenet_r_synsets.txt").decode().split()
    root = write_files(tmp_path / "r", [(f"{name}/{name}.jpg", data.val[0].jpeg) for name in ids])
    score = ["eval", f"timm='{model_folder}'", f"data.root={root}", "data.workers=0"]
    succeed(*score, f"out={tmp_path}/own/eval")
    succeed(*score, f"out={tmp_path}/all/eval", "among=all")
    in_the_first_five = len(set(ids) & set(IDS[:5]))
    assert report(tmp_path / "own")["top5_error"] == pytest.approx(100 - 5 / 2)
    assert report(tmp_path / "all")["top5_error"] == pytest.approx(100 - in_the_first_five / 2)
    assert "not on the paper's validation set" in cautions(report(tmp_path / "own"))


def test_a_subsets_own_numbering_is_named_in_the_log_and_the_report(model_folder, data, tmp_path):
    root = write.webdataset(tmp_path / "set", anonymous(data))
    score = ["eval", f"timm='{model_folder}'", f"data.root={root}", f"out={tmp_path}/eval"]
    assert "warning: The labels in" in succeed(*score, "data.workers=0")
    assert "They go only from 0 to 3" in cautions(report(tmp_path))
