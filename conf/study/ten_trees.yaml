# Ten drawn trees with 1,300 turns each, on the first problem of `ladder`. It takes 30 minutes on a core.
#   python train.py study=ten_trees data.root=DIR
settings: >-
  experiment=paper backbone.name=resnet18 backbone.pretrained=true backbone.frozen=true
  backbone.taps=1 data.image_size=64 data.workers=0 data.holdout_per_class=100
  data.first_classes=25 data.train_per_class=100 train.batch_size=2500
  train.micro_batch_size=500 train.eval_train_images=0
scoring: split=holdout

stages:
  forest:
    settings: forest.depth=10 train.epochs=13000 train.eval_every=1000
    seeds: [0, 1, 2]
  softmax:
    settings: >-
      head=softmax softmax.lr_multiplier=10 train.weight_decay=0.3
      train.epochs=1300 train.eval_every=1300
    seeds: [0, 1, 2]

rows:
  Ten trees: { stage: forest }
  Softmax: { stage: softmax }
differences:
  Trees for a softmax: [Ten trees, Softmax]
