# One tree of `paper` over its real 1,300 turns, on stored features of Tiny ImageNet, in the paper's
# proportions: about 32 leaves a class, and 100 samples a class in a batch. It takes 35 minutes.
#   python train.py study=ladder data.root=DIR
# The tree is not tuned here. Each softmax has GoogLeNet's dropout, and the best of the weight decays
# 0.03, 0.1 and 0.3, and with 400 images also 0.01, on the images that score it. Its loss is convex,
# so it needs fewer steps.
settings: >-
  experiment=paper backbone.name=resnet18 backbone.pretrained=true backbone.frozen=true
  backbone.taps=1 data.image_size=64 data.workers=0 data.holdout_per_class=100 forest.trees=1
  train.micro_batch_size=500 train.eval_train_images=0 softmax.lr_multiplier=10
scoring: split=holdout

stages:
  tree_25x100:
    settings: >-
      data.first_classes=25 train.batch_size=2500 forest.depth=10
      data.train_per_class=100 train.epochs=1300 train.eval_every=26
  softmax_25x100:
    like: tree_25x100
    settings: >-
      head=softmax train.epochs=300 train.weight_decay=0.3
      network.dropout=[0.7,0.7,0.4]
  unbounded:
    like: tree_25x100
    settings: forest.max_norm=null
    keeps: [forest.max_norm]
  no_level_gain:
    like: tree_25x100
    settings: forest.level_gain=1
    keeps: [forest.level_gain]

  tree_25x400:
    like: tree_25x100
    settings: data.train_per_class=500 train.epochs=325 train.eval_every=7
  softmax_25x400:
    like: tree_25x400
    settings: >-
      head=softmax train.epochs=100 train.warmup_epochs=2 train.weight_decay=0.1
      network.dropout=[0.7,0.7,0.4]

  tree_100x100:
    like: tree_25x100
    settings: data.first_classes=100 train.batch_size=10000 forest.depth=12
  softmax_100x100:
    like: tree_100x100
    settings: >-
      head=softmax train.epochs=300 train.weight_decay=0.1
      network.dropout=[0.7,0.7,0.4]

  tree_100x400:
    like: tree_25x400
    settings: data.first_classes=100 train.batch_size=10000 forest.depth=12
  softmax_100x400:
    like: tree_100x400
    settings: >-
      head=softmax train.epochs=100 train.warmup_epochs=2 train.weight_decay=0.03
      network.dropout=[0.7,0.7,0.4]

rows:
  Tree, 25 classes of 100: { stage: tree_25x100 }
  Softmax, 25 classes of 100: { stage: softmax_25x100 }
  Unbounded tree, 25 classes of 100: { stage: unbounded }
  Tree without the level gain, 25 classes of 100: { stage: no_level_gain }
  Tree, 25 classes of 400: { stage: tree_25x400 }
  Softmax, 25 classes of 400: { stage: softmax_25x400 }
  Tree, 100 classes of 100: { stage: tree_100x100 }
  Softmax, 100 classes of 100: { stage: softmax_100x100 }
  Tree, 100 classes of 400: { stage: tree_100x400 }
  Softmax, 100 classes of 400: { stage: softmax_100x400 }
