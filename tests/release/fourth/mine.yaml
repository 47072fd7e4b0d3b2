base: table2
settings: device=cpu forest.trees=2 forest.depth=3 train.batch_size=20 train.epochs=2
stages:
  data: null
  pilot:
    reads: null
    settings: >-
      sweep.rates=1 sweep.growth=0 forest.max_norm=1,2 softmax.label_smoothing=0,0.1
      data.first_classes=null data.holdout_per_class=4 forest.depth=3 train.batch_size=20
      train.epochs=2
    gate: null
  forest: {reads: null, seeds: [0]}
  baseline: null
  ten_crops: null
  bvlc: null
  seeds: null
  seven_models: null
rows:
  BVLC's GoogLeNet: null
  GoogLeNet★: null
  dNDF.NET, 10 crops: null
  dNDF.NET, 7 models: null
differences:
  Batch and schedule: null
  All three together: null
