"""The manual's examples run, and its links and names exist."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import dndfnet
from benchmarks import settings_page
from dndfnet.cli import export, predict
from dndfnet.config.run import flatten
from dndfnet.config.study import FairConfig, Stage, StudyConfig
from dndfnet.launch.settings import eval_config, run_config
from tests.helpers import REPOSITORY, succeed

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_python_example_runs(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed("train", *small, "train.max_steps=1", "run_dir=run")
    succeed("export", "run=run", "out=digits.safetensors")
    Image.new("RGB", (50, 40)).save("photo.jpg")
    left = {}
    # features.md writes the vectors that training.md reads. Plug-ins have tests of their own.
    for page in sorted(
        set(PAGES) - {REPOSITORY / f"docs/{n}.md" for n in ("extending", "changing")}
    ):
        for block in blocks(page, "python"):
            exec(block, left.setdefault(page.stem, {}))
    assert left["forest"]["error"] < 0.1
    assert left["training"]["report"]["top1_error"] < 20
    assert len(left["models"]["why"].trees) == 6


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"
    for name, target in re.findall(r"\[`(?:\w+\.)?(\w+)`\]\(([^)]+\.py)\)", page.read_text()):
        source = (page.parent / target).read_text()
        assert name == "py" or re.search(rf"(def|class) {name}\b", source), name


@each_page
def test_source_files_exist(page):
    for name in re.findall(r"`(\w+/[\w/]+\.(?:py|yaml))`", page.read_text()):
        assert (REPOSITORY / name).exists() or (REPOSITORY / "dndfnet" / name).exists(), name


def test_the_page_of_settings_is_what_the_code_declares():
    assert settings_page.PAGE.read_text() == settings_page.text(), "run `make settings`"
    listed = set(re.findall(r"^\| `([\w.]+)`", settings_page.text(), re.MULTILINE))
    untyped = {"data.fill", "backbone.inputs", "backbone.relative_to"}
    assert listed >= flatten(run_config([]).model_dump()).keys() - untyped


def test_the_page_of_python_names_has_all_the_public_ones():
    page = (REPOSITORY / "docs/api.md").read_text()
    assert [name for name in dndfnet.__all__ if f"`dndfnet.{name}" not in page] == []


@pytest.fixture(scope="module")
def known():
    keys = {*flatten(run_config([]).model_dump()), *flatten(eval_config([]).model_dump())}
    keys |= {*flatten(FairConfig.defaults(), "sweep."), "cosine.scale", "cosine.lr_multiplier"}
    keys |= {*export._Options.model_fields, *predict._Options.model_fields}
    keys |= {*flatten(StudyConfig.defaults(), "study."), "study", "sweep.variants"}
    return keys | {"cluster", "sweep", "card", "ranks", "trial", "decode", *Stage.model_fields}


@each_page
def test_settings_exist(page, known):
    groups = "|".join({key.partition(".")[0] for key in known if "." in key})
    dotted = re.findall(rf"(?<![\w./-])((?:{groups})\.\w+)(?=[=`])", page.read_text())
    names = {name for name in dotted if Path(name).suffix not in (".py", ".md", ".json", ".txt")}
    names -= {"train.npy", "wandb.log", "forest.routed"}
    for block in blocks(page, "sh"):
        words = shlex.split(block.replace("\\\n", " "), comments=True)
        names |= {word.partition("=")[0] for word in words if re.match(r"[a-z][\w.]*=", word)}
    names = {re.sub(r"^stages\.\w+\.|(?<=^sweep\.variants)\.\w+", "", name) for name in names}
    assert names - known == set()


def test_the_error_class_needs_no_import_of_its_own():
    subprocess.run([sys.executable, "-c", "import dndfnet; dndfnet.errors.UserError"], check=True)
