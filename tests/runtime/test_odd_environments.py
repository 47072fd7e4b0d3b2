"""An odd environment works, or a message names the cause."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from dndfnet.data.finding.class_names import class_names
from tests.helpers import SMALL, refusal, report, succeed, write_class_folders


@pytest.fixture
def homeless(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "USER", "LOGNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError("uid not found")))


def test_without_a_home_the_cache_must_be_given(homeless, small, tmp_path):
    train = ["train", *small, "data.workers=0", "train.max_steps=1", f"run_dir={tmp_path}/run"]
    assert "Set HOME, or give a data.cache_dir" in refusal(*train)
    succeed(*train, f"data.cache_dir={tmp_path}/cache")


def test_a_class_that_the_locale_cannot_read_is_named_and_drawn(tmp_path):
    assert class_names(["café".encode().decode("ascii", "surrogateescape")]) == ["café"]
    root = write_class_folders(tmp_path / "images", ("blue", os.fsdecode(b"caf\xe9"), "red"))
    train = [*SMALL, f"data.root={root}", "data.workers=0", "train.max_steps=1"]
    assert "set LC_ALL=C.UTF-8" in succeed("train", *train, f"run_dir={tmp_path}/run")
    succeed("eval", f"run={tmp_path}/run")
    assert "caf\ufffd" in [each["name"] for each in report(tmp_path / "run")["per_class"]]


def test_an_index_from_an_ascii_locale_serves_no_other(tmp_path):
    root = write_class_folders(tmp_path / "images", ("blue", "café"))
    program = (
        "import sys; from pathlib import Path; "
        "from dndfnet.data.finding.index_cache import Place, listed; "
        "images = listed(Place(Path(sys.argv[1])), None); print(ascii(images.classes), "
        "ascii(images.index.notes))"
    )
    command = [sys.executable, "-c", program, root / "train"]
    in_ascii = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert b"encoding, ascii, cannot read" in subprocess.check_output(command, env=in_ascii)
    in_utf8 = subprocess.check_output(command, env=os.environ | {"PYTHONUTF8": "1"})
    assert in_utf8 == b"('blue', 'caf\\xe9') ()\n"


def test_a_missing_cpp_compiler_is_named(small, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    said = refusal("train", *small, "backbone.compile=true", f"run_dir={tmp_path}/run")
    assert "C++ compiler" in said and "backbone.compile=false" in said


def test_a_path_in_a_home_that_is_missing_is_named(homeless):
    assert "Set HOME, or give a full path" in refusal("train", "run_dir=~/run")
