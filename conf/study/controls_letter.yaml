# The heads of `controls_features` on Letter, with a forest small enough to tune in minutes.
# It takes three minutes on a core.
#   python train.py study=controls_letter data.root=FILE
settings: experiment=letter forest.trees=10 forest.depth=8 train.epochs=10 train.schedule=cosine

stages:
  tuning:
    kind: tune
    settings: head=forest,softmax,ensemble,mlp sweep.rates=5 sweep.seeds=2 sweep.growth=4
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
