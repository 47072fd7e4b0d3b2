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
#   tuned_by   the pilot whose winner, for its head, it takes in place of its own settings
#   models     the stages whose runs it scores: as one ensemble, or under `ensemble: false` singly
#   after      any other stages to wait for
#   seeds      a run for each of these numbers, which are added to the seed
#   gate       stop if the first head is dead, or if its error is clearly above the second's and
#              more than this many times as high
#   gpus, tasks, sbatch   one job's GPUs, the jobs that share the trials, and flags for sbatch

settings: "" # for every stage but those that score
scoring: "" # overrides of eval.py, for every row

stages:
  data:
    kind: pack
    settings: experiment=paper data.workers=16
    gpus: 0

  # A fortieth of the real run: of its classes, images, batch, leaves and weights. It has the real
  # 13,000 steps, and ten times the decay that it names, as its images are so few.
  pilot:
    kind: tune
    reads: data
    settings: >-
      experiment=paper sweep.rates=1 sweep.seeds=2 sweep.growth=3
      train.weight_decay=0.0006,0.002,0.006 train.lr=0.02,0.05,0.125
      data.first_classes=25 data.train_per_class=1200 data.holdout_per_class=100
      backbone.width=0.16 forest.split_inputs=80 forest.depth=10
      train.batch_size=2500 train.epochs=1084 train.eval_every=20
      train.statistics_samples=250 train.weight_decay_samples=1281167
    keeps:
      - data.first_classes
      - backbone.width
      - forest.split_inputs
      - forest.depth
      - train.batch_size
      - train.epochs
    gate: 1.1
    tasks: 9

  forest:
    reads: data
    tuned_by: pilot
    settings: experiment=paper train.weight_decay_samples=1281167
    seeds: [0, 1, 2]
    gpus: 12

  control:
    like: forest
    settings: head=softmax

  literal:
    reads: data
    after: [pilot]
    settings: experiment=literal train.weight_decay_samples=1281167
    keeps: # so that it stays without our rules
      - network.standardize_features
      - forest.fit_when
      - forest.fit_from
      - forest.fit_per_class
      - forest.scouts
      - forest.level_gain
      - forest.max_norm
      - forest.catch_up_steps
    gpus: 12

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
      The control is dNDF.NET with softmaxes for forests. Its standardized features, clipped
      gradients and lack of dropout count as part of the batch and schedule.
  dNDF.NET, as printed:
    stage: literal
    published: 7.84
    note: The row as printed has none of the rules that we added, and the pilot does not tune it.
  dNDF.NET: { stage: forest, published: 7.84 }
  dNDF.NET, 10 crops: { stage: ten_crops, published: 7.08 }
  dNDF.NET, 7 models: { stage: seven_models, published: 6.38 }

differences: # one row's error less another's. The first that is known gives the verdict
  Forests for softmaxes: [dNDF.NET, Control]
  Averaging three heads: [Control, "Control, last head"]
  Batch and schedule: ["Control, last head", GoogLeNet★]
  All three together: [dNDF.NET, GoogLeNet★]

# From the largest down: what the plan offers if the budget buys no verdict. Whatever keeps all
# the classes comes first. Fewer classes come before fewer epochs, since they leave a tree its 1,300
# turns. The network shrinks with them.
smaller:
  - stages.forest.seeds=[0,1] stages.control.seeds=[0,1]
  - stages.forest.seeds=[0,1] stages.control.seeds=[0,1] precision=bfloat16
  - >-
    data.first_classes=500 train.batch_size=50000 forest.depth=14
    backbone.width=0.7 forest.split_inputs=350
  - >-
    data.first_classes=250 train.batch_size=25000 forest.depth=13
    backbone.width=0.5 forest.split_inputs=250
  - >-
    data.first_classes=100 train.batch_size=10000 forest.depth=12
    backbone.width=0.32 forest.split_inputs=160
  - >-
    data.first_classes=100 train.batch_size=10000 forest.depth=12
    backbone.width=0.32 forest.split_inputs=160
    data.image_size=64
    stages.forest.gpus=1 stages.control.gpus=1 stages.literal.gpus=1
  - >-
    data.first_classes=25 train.batch_size=2500 forest.depth=10
    backbone.width=0.16 forest.split_inputs=80
    data.image_size=64 train.statistics_samples=250
    stages.forest.gpus=1 stages.control.gpus=1 stages.literal.gpus=1
  - >-
    data.first_classes=25 train.batch_size=2500 forest.depth=10
    backbone.width=0.16 forest.split_inputs=80
    data.image_size=64 train.statistics_samples=250 train.epochs=250 stages.pilot.train.epochs=271
    stages.forest.gpus=1 stages.control.gpus=1 stages.literal.gpus=1
  - >-
    data.first_classes=25 train.batch_size=2500 forest.depth=10
    backbone.width=0.16 forest.split_inputs=80
    data.image_size=32 train.statistics_samples=250 train.epochs=100 stages.pilot.train.epochs=108
    stages.forest.gpus=1 stages.control.gpus=1 stages.literal.gpus=1
