# A forest against a softmax on a pretrained ResNet-18 that learns, on 40 classes of Tiny ImageNet.
# Each head is tuned on a hold-out, and its winner is then trained on all samples with three seeds.
# It takes six minutes on a core.
#   python train.py study=fine_tuning data.root=DIR
settings: >-
  experiment=finetune data.first_classes=40 data.train_per_class=30 data.image_size=32
  data.workers=0

stages:
  tuning:
    kind: tune
    settings: head=forest,softmax sweep.rates=3 sweep.seeds=2 sweep.growth=4 data.holdout_per_class=10
  forest: { tuned_by: tuning, seeds: [0, 1, 2] }
  softmax: { like: forest, settings: head=softmax }

rows:
  Forest: { stage: forest }
  Softmax: { stage: softmax }
differences:
  A forest for a softmax: [Forest, Softmax]
