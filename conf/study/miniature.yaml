# The stages of table2, on ten classes at 32 pixels: minutes on a CPU. It shows that a study works
# from end to end. Its runs are far too short for their verdict to say anything about the paper's.
base: table2

settings: >-
  device=cpu data.first_classes=10 data.train_per_class=60 data.image_size=32
  forest.trees=3 forest.depth=6 train.eval_every=2 train.eval_train_images=100
  train.micro_batch_size=200 data.workers=0 wandb.mode=disabled

stages:
  data:
    settings: data.workers=0
  pilot:
    settings: >-
      sweep.rates=2 sweep.growth=1 train.weight_decay=0.002 train.lr=0.05
      data.first_classes=10 data.train_per_class=40 data.holdout_per_class=20 forest.depth=6
      train.batch_size=100 train.epochs=4 train.eval_every=4 train.warmup_share=0.125
    keeps: []
    tasks: 2
  forest:
    settings: train.batch_size=200 train.epochs=4 train.warmup_share=0.125
    gpus: 2
  literal:
    settings: train.batch_size=200 train.epochs=4 train.warmup_share=0.125
    gpus: 1
  baseline:
    settings: train.epochs=4 train.clip_norm=5
  bvlc:
    settings: train.epochs=4
  seeds:
    seeds: [3]

rows:
  dNDF.NET:
    note: A miniature's runs are far too short to say anything about forests.

smaller: []
