# Table 2 of the paper. To change it, copy it, or write a file that begins with `base: table2` and
# gives only what differs. Its `settings` are then added to these, and null removes an entry.
#
# The budget goes first to the two rows of the first difference, which are paid for together, and
# then to the other stages in their order here. A stage has:
#   kind       pack (check and decode the images), tune (a fair sweep), train (the default) or score
#   settings   overrides of train.py, or for score of eval.py. The command's overrides win
#   keeps      settings that the command changes only by naming the stage, as stages.NAME.KEY=VALUE
#   published  if true, it keeps all its settings but the choice of samples and of hardware
#   like       a stage whose fields it starts from
#   reads      the stage whose pack it uses in place of the original files, if the pixels agree
#   tuned_by   the pilot whose winner, for its head, it takes
#   models     the stages whose runs it scores: as one ensemble, or under `ensemble: false` singly
#   after      any other stages to wait for
#   seeds      a run for each of these numbers, which are added to the seed
#   gate       stop if the first head is dead, if either head's error turned upward, or if the
#              first's is clearly above the second's and more than this many times as high
#   gpus, tasks, sbatch   one job's GPUs, the jobs that share the trials, and flags for sbatch

settings: "" # for every stage but those that score
scoring: "" # overrides of eval.py, for every row

stages:
  data:
    kind: pack
    settings: experiment=paper data.workers=16
    gpus: 0

  # The real network and the real 1,300 turns a tree, on a fortieth of the classes. As in the real
  # run, a class has 100 images in a batch, and about 32 leaves.
  pilot:
    kind: tune
    reads: data
    settings: >-
      experiment=paper sweep.rates=3 sweep.seeds=2 sweep.growth=3
      forest.max_norm=1,2,4 softmax.label_smoothing=0,0.1,0.2
      data.first_classes=25 data.train_per_class=1200 data.holdout_per_class=100
      forest.depth=10 train.batch_size=2500 train.epochs=1084 train.eval_every=20
      train.statistics_samples=250
    keeps: [data.first_classes, forest.depth, train.batch_size, train.epochs]
    gate: 1.1
    tasks: 9

  forest:
    reads: data
    tuned_by: pilot
    settings: experiment=paper
    seeds: [0, 1, 2]
    gpus: 12

  control:
    like: forest
    settings: head=softmax

  baseline:
    reads: data
    after: [pilot]
    settings: experiment=baseline
    published: true

  ten_crops:
    kind: score
    models: [forest]
    ensemble: false
    settings: crops=10

  bvlc:
    after: [pilot]
    settings: experiment=bvlc
    published: true

  seeds:
    like: forest
    seeds: [3, 4, 5, 6]

  seven_models:
    kind: score
    models: [forest, seeds]

rows: # `published` is a top-5 error
  BVLC's GoogLeNet:
    stage: bvlc
    published: 11.1
    note: >-
      BVLC's row has the recipe of Caffe's model zoo. On all of ImageNet, an error far from the
      zoo's points to a fault in the data or in dndfnet.
  GoogLeNet★: { stage: baseline, published: 10.02 }
  Control, last head: { stage: control, predict: last }
  Control:
    stage: control
    note: >-
      The control is dNDF.NET with softmaxes for forests. Its standardized features and clipped
      gradients count as part of the batch and schedule.
  dNDF.NET: { stage: forest, published: 7.84 }
  dNDF.NET, 10 crops: { stage: ten_crops, published: 7.08 }
  dNDF.NET, 7 models: { stage: seven_models, published: 6.38 }

differences: # one row's error less another's. The first that is known gives the verdict
  Forests for softmaxes: [dNDF.NET, Control]
  Averaging three heads: [Control, "Control, last head"]
  Batch and schedule: ["Control, last head", GoogLeNet★]
  All three together: [dNDF.NET, GoogLeNet★]

# From the largest down: what the plan offers if the budget buys no verdict. Fewer classes come
# before fewer epochs, since they leave a tree its 1,300 turns.
smaller:
  - stages.forest.seeds=[0,1] stages.control.seeds=[0,1]
  - data.first_classes=500 train.batch_size=50000 forest.depth=14
  - data.first_classes=250 train.batch_size=25000 forest.depth=13
  - data.first_classes=100 train.batch_size=10000 forest.depth=12
  - >-
    data.first_classes=100 train.batch_size=10000 forest.depth=12 data.image_size=64
    stages.forest.gpus=1 stages.control.gpus=1
  - >-
    data.first_classes=25 train.batch_size=2500 forest.depth=10 data.image_size=64
    train.statistics_samples=250
    stages.forest.gpus=1 stages.control.gpus=1
  - >-
    data.first_classes=25 train.batch_size=2500 forest.depth=10 data.image_size=64
    train.statistics_samples=250
    stages.forest.gpus=1 stages.control.gpus=1 train.epochs=250 stages.pilot.train.epochs=271
  - >-
    data.first_classes=25 train.batch_size=2500 forest.depth=10 data.image_size=32
    train.statistics_samples=250
    stages.forest.gpus=1 stages.control.gpus=1 train.epochs=100 stages.pilot.train.epochs=108
