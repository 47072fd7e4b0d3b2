# The trials of docs/results.md. Each is `shared` plus its own overrides, which win.
# Every setting that a stage studies is spelt out, so that a change of preset changes no trial.
classes:
  ten: [n01443537, n02002724, n02231487, n02669723, n02909870, n03255030, n03770439, n04070727,
    n04398044, n07615774]
  forty: [n01443537, n01742172, n01784675, n01944390, n02002724, n02094433, n02123045, n02132136,
    n02231487, n02281406, n02410509, n02481823, n02669723, n02791270, n02814533, n02841315,
    n02909870, n02963159, n03026506, n03126707, n03255030, n03404251, n03584254, n03662601,
    n03770439, n03838899, n03937543, n03983396, n04070727, n04146614, n04259630, n04328186,
    n04398044, n04486054, n04532670, n04597913, n07615774, n07734744, n07871810, n09246464]

stages:
  rates:
    shared: &small_paper
      - experiment=paper data.image_size=32 data.holdout_per_class=50 data.workers=0
      - data.classes=$ten
      - forest.depth=8 train.batch_size=500 train.micro_batch_size=125 train.epochs=12
      - train.eval_every=2 train.eval_train_images=0
      - train.lr=0.05 train.warmup_epochs=2 train.clip_norm=5
      - forest.lr_multiplier=10 forest.init_scale=1
    trials:
      - train.lr=0.05 forest.lr_multiplier=10
      - train.lr=0.01 forest.lr_multiplier=10
      - train.lr=0.05 forest.lr_multiplier=1
      - train.lr=0.01 forest.lr_multiplier=1
      - train.lr=0.25 forest.lr_multiplier=1

  stability:
    shared: *small_paper
    trials:
      - train.warmup_epochs=0
      - train.clip_norm=null
      - train.warmup_epochs=0 train.clip_norm=null
      - forest.init_scale=0.1

  baseline:
    shared:
      - experiment=baseline data.image_size=32 data.holdout_per_class=50 data.workers=0
      - data.classes=$ten
      - train.epochs=12 train.eval_every=2 train.eval_train_images=0
      - train.lr=0.01 train.clip_norm=null
    trials:
      - train.clip_norm=null
      - train.clip_norm=5

  softmax:
    shared:
      - experiment=tiny data.classes=$forty data.holdout_per_class=100
      - train.epochs=5 train.warmup_epochs=1 train.eval_every=5 train.eval_train_images=0
      - train.batch_size=100 train.lr=0.05 train.weight_decay=5e-4 network.dropout=[0.2,0.2,0.2]
      - head=softmax softmax.lr_multiplier=0.05 softmax.label_smoothing=0.1
    trials:
      - softmax.label_smoothing=0.1
      - train.batch_size=50 train.weight_decay=2e-3
