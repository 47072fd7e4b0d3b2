settings: >-
  experiment=probe device=cpu forest.trees=2 forest.depth=3 forest.online_refresh=20
  train.batch_size=12 train.epochs=2 train.eval_train_images=12
stages:
  pilot:
    kind: tune
    settings: sweep.rates=2 sweep.seeds=2 data.holdout_per_class=4
    gate: 2
  forest: {tuned_by: pilot}
  control: {like: forest, settings: head=softmax}
  seeds: {like: forest, seeds: [1]}
  both: {kind: score, models: [forest, seeds]}
rows:
  Forest: {stage: forest}
  Control: {stage: control}
  Two models: {stage: both}
differences:
  The head: [Forest, Control]
