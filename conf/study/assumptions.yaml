# A small copy of the real run, on CIFAR-10's class folders: the softmax, `paper` and `literal` over
# three seeds, and `paper` with dropout and without each rule that we added. A run takes up to 15
# minutes on a core.
#   python train.py study=assumptions data.root=DIR    # with the test images in DIR/val
#
# As in the real run, there are 13 steps in each of 1,000 epochs, a batch has three or four samples
# for each leaf, a split of the first forests reads half of their features, and a fit sees one batch.
# With so few images, the decay is about 30 times the presets'.
settings: >-
  experiment=paper backbone.width=0.0625 data.image_size=32 data.train_per_class=325
  forest.depth=6 forest.split_inputs=32 forest.fit_per_class=0
  train.batch_size=250 train.micro_batch_size=250 train.weight_decay=0.06
  train.eval_every=50 train.eval_train_images=1000 data.workers=0

stages:
  data: { kind: pack, gpus: 0 }
  paper: { reads: data, seeds: [0, 1, 2] }
  softmax: { like: paper, settings: head=softmax }

  # Each stage keeps what its row is named for, whatever the command overrides.
  literal:
    like: paper
    settings: experiment=literal train.weight_decay=0.02
    keeps:
      - network.standardize_features
      - forest.fit_when
      - forest.fit_from
      - forest.fit_per_class
      - forest.scouts
      - forest.level_gain
      - forest.max_norm
      - forest.catch_up_steps

  # GoogLeNet's dropout, under which the forests fall behind.
  dropout:
    reads: data
    settings: network.dropout=[0.7,0.7,0.4]
    keeps: [network.dropout]

  raw_features:
    reads: data
    settings: network.standardize_features=false
    keeps: [network.standardize_features]
  no_bound:
    reads: data
    settings: forest.max_norm=null
    keeps: [forest.max_norm]
  no_level_gain:
    reads: data
    settings: forest.level_gain=1
    keeps: [forest.level_gain]
    seeds: [0, 1, 2] # since the error is this rule's only reason
  fit_before:
    reads: data
    settings: forest.fit_when=before
    keeps: [forest.fit_when]
  fit_from_uniform:
    reads: data
    settings: forest.fit_from=uniform
    keeps: [forest.fit_from]
  no_scouts:
    reads: data
    settings: forest.scouts=null
    keeps: [forest.scouts]

  # A quarter of the images, which the network memorises early. An epoch has four steps.
  quarter:
    reads: data
    settings: data.train_per_class=81 train.epochs=3250 train.eval_every=130
    keeps: [data.train_per_class]
    seeds: [0, 1]
  quarter_softmax: { like: quarter, settings: head=softmax }

rows:
  Our recipe: { stage: paper }
  Softmax: { stage: softmax }
  The paper as printed: { stage: literal }
  With GoogLeNet's dropout: { stage: dropout }
  Without standardizing: { stage: raw_features }
  Without the bound: { stage: no_bound }
  Without the level gain: { stage: no_level_gain }
  With the fit before the step: { stage: fit_before }
  With each fit from uniform leaves: { stage: fit_from_uniform }
  Without scouts: { stage: no_scouts }
  Our recipe on 81 images a class: { stage: quarter }
  Softmax on 81 images a class: { stage: quarter_softmax }

differences:
  Forests for softmaxes: [Our recipe, Softmax]
  The printed method for softmaxes: [The paper as printed, Softmax]
  Our recipe for the printed method: [Our recipe, The paper as printed]
  Forests on few images: [Our recipe on 81 images a class, Softmax on 81 images a class]
