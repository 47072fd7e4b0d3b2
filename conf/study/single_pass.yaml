# Whether a part of each batch may give the statistics: `paper` over its real 13,000 steps, with
# LeNet-5 on MNIST. The statistics of 25 samples are far noisier than those of the preset's 2,000.
# It takes 50 minutes on a core. Its dropout, rate and decay are those of ladder.yaml.
#   python train.py study=single_pass data.root=MNIST
settings: >-
  experiment=paper backbone.name=lenet backbone.taps=1 data.builtin=mnist data.image_size=28
  data.workers=0 data.holdout_per_class=1000 forest.depth=8
  train.batch_size=100 train.epochs=26 train.eval_every=2 train.eval_train_images=0
  train.weight_decay=2e-4 forest.catch_up_steps=3 forest.catch_up_turns=10
  network.dropout=[0.7,0.7,0.4] forest.lr_multiplier=3
  forest.init_scale=0.3 forest.level_gain=2
scoring: split=holdout

stages:
  part:
    settings: train.statistics_samples=25 train.micro_batch_size=75
    keeps: [train.statistics_samples]
    seeds: [0, 1]
  whole:
    like: part
    settings: train.statistics_samples=null train.micro_batch_size=100

rows:
  A quarter of the batch: { stage: part }
  The whole batch: { stage: whole }
differences:
  A part for the whole: [A quarter of the batch, The whole batch]
