import json
import shutil
import textwrap

STUDY = """
    settings: >-
      experiment=probe device=cpu forest.trees=2 forest.depth=4 train.batch_size=50 train.epochs=3
      sweep.growth=0
    stages:
      pilot: {kind: tune, settings: sweep.rates=2 sweep.seeds=2 sweep.holdout_share=0.5, gate: 1.1}
      forest: {tuned_by: pilot}
      control: {like: forest, settings: head=softmax}
    rows:
      Forest: {stage: forest}
      Control: {stage: control}
    differences:
      The head: [Forest, Control]
"""


def small_copy(folder, place, *more):
    """As the manual's line makes it, but without the report, which must be made anew."""
    left_out = shutil.ignore_patterns(
        "checkpoints", "pack", "report.*", "tables*", "figures", *more
    )
    return shutil.copytree(folder, place / folder.name, ignore=left_out)


def whole_report(folder):
    """Its files, without the folder's own path. A PDF has the time in it."""
    files = [folder / "eval" / name for name in ("report.md", "tables.json")]
    files += [*folder.glob("eval/tables/*"), *folder.glob("eval/figures/*.png")]
    found = {file.name: file.read_bytes() for file in files}

    def without_places(entries):
        return {key: value for key, value in entries if key not in ("directory", "checkpoint")}

    report = (folder / "eval/report.json").read_text()
    return found | json.loads(report, object_pairs_hook=without_places)


def write_study(folder, text):
    (folder / "mine.yaml").write_text(textwrap.dedent(text))
    return f"study={folder / 'mine.yaml'}"
