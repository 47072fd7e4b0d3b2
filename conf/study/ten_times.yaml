# Do the other presets' heads get worse if they train for ten times their usual epochs? `tiny` and
# `modern` have stored features here in place of their network, which leaves room for the steps.
# It takes a quarter of an hour on a core.
#   python train.py study=ten_times data.root=DIR
settings: >-
  backbone.name=resnet18 backbone.pretrained=true backbone.taps=1 data.image_size=64 data.workers=0
  data.first_classes=25 data.train_per_class=100 data.holdout_per_class=100
  train.eval_train_images=0
scoring: split=holdout

stages:
  probe:
    settings: experiment=probe train.epochs=200 train.eval_every=10
  probe_softmax: { like: probe, settings: head=softmax }

  tiny:
    settings: >-
      experiment=tiny backbone.frozen=true data.flip=false data.train_per_class=400
      train.epochs=120 train.eval_every=6
  tiny_softmax: { like: tiny, settings: head=softmax }

  modern:
    settings: >-
      experiment=modern backbone.frozen=true data.flip=false data.train_crop=center forest.depth=7
      forest.online_refresh=625 train.micro_batch_size=256 train.epochs=900 train.eval_every=45
  modern_softmax: { like: modern, settings: head=softmax }

  finetune:
    settings: >-
      experiment=finetune data.first_classes=10 data.image_size=32
      train.epochs=30 train.eval_every=3

rows:
  probe, forest: { stage: probe }
  probe, softmax: { stage: probe_softmax }
  tiny, forest: { stage: tiny }
  tiny, softmax: { stage: tiny_softmax }
  modern, forest: { stage: modern }
  modern, softmax: { stage: modern_softmax }
  finetune, forest: { stage: finetune }
