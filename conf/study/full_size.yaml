# One tree of depth 15 for its 1,300 turns, on 100,000 stored features of 1,000 classes. It takes
# about two hours on a core, and over 15 GB.
#   python -m benchmarks.thousand_classes TINY_IMAGENET DIR
#   python train.py study=full_size data.root=DIR
settings: >-
  experiment=paper backbone.name=resnet18 backbone.pretrained=true backbone.frozen=true
  backbone.taps=1 data.image_size=64 data.workers=0 data.holdout_per_class=10
  train.micro_batch_size=2000 train.eval_train_images=0

stages:
  tree:
    settings: forest.trees=1 forest.routing_cache_gib=13 train.epochs=1300 train.eval_every=52
  softmax: # the best of nine on the hold-out. Small batches reach its one minimum sooner
    settings: >-
      head=softmax train.batch_size=2000 train.warmup_epochs=1 train.epochs=45 train.eval_every=45
      softmax.lr_multiplier=10 train.weight_decay=0.007 network.dropout=[0.7,0.7,0.4]

rows:
  One tree: { stage: tree }
  Softmax: { stage: softmax }
differences:
  A tree for a softmax: [One tree, Softmax]
