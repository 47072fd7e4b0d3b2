# A forest against its three controls, on stored ResNet-18 features of 100 classes of Tiny ImageNet.
# Each head is tuned on a hold-out, and its winner is then trained on all samples with three seeds.
# It takes five minutes on a core.
#   python train.py study=controls_features data.root=DIR
settings: >-
  experiment=probe data.first_classes=100 data.train_per_class=40 data.val_per_class=30
  data.image_size=64

stages:
  tuning:
    kind: tune
    settings: head=forest,softmax,ensemble,mlp sweep.rates=3 sweep.seeds=2 sweep.growth=4
  forest: { tuned_by: tuning, seeds: [0, 1, 2] }
  softmax: { like: forest, settings: head=softmax }
  ensemble: { like: forest, settings: head=ensemble }
  mlp: { like: forest, settings: head=mlp }

rows:
  Forest: { stage: forest }
  Softmax: { stage: softmax }
  Ensemble: { stage: ensemble }
  MLP: { stage: mlp }
differences:
  A forest for a softmax: [Forest, Softmax]
  A forest for an ensemble: [Forest, Ensemble]
  A forest for an MLP: [Forest, MLP]
