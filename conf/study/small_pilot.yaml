# The pilot of table2, for the small copy in assumptions.yaml: its decays and its gate on a part of
# the copy, and then its winners on the copy itself.
#   python train.py study=small_pilot data.root=DIR
# As in table2's pilot, the decay is ten times the value that is named, so 0.006 is the copy's 0.06.
settings: >-
  experiment=paper backbone.width=0.0625 data.image_size=32 data.train_per_class=325
  forest.depth=6 forest.split_inputs=32 forest.fit_per_class=0
  train.batch_size=250 train.micro_batch_size=250 train.weight_decay_samples=1281167
  train.eval_every=50 train.eval_train_images=1000 data.workers=0

stages:
  data: { kind: pack, gpus: 0, settings: data.train_per_class=null }

  # Three tenths of the copy's classes, images, batch and weights, and a quarter of its leaves.
  pilot:
    kind: tune
    reads: data
    settings: >-
      sweep.rates=1 sweep.seeds=2 sweep.growth=0
      train.weight_decay=0.0006,0.002,0.006
      data.first_classes=3 data.holdout_per_class=1000 train.batch_size=75
      backbone.width=0.034 forest.split_inputs=18 forest.depth=4
    gate: 1.1

  forest: { reads: data, tuned_by: pilot }
  control: { like: forest, settings: head=softmax }

rows:
  Forest: { stage: forest }
  Softmax: { stage: control }

differences:
  Forests for softmaxes: [Forest, Softmax]
