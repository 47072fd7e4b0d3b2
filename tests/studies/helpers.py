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


def write_study(folder, text):
    (folder / "mine.yaml").write_text(textwrap.dedent(text))
    return f"study={folder / 'mine.yaml'}"
