# The trials of trials.csv. Each is `shared` plus its own overrides, which win.
# A search spells out every setting that it studies, so that a change of preset changes no trial.
# A stage with `seeds` or `compare` sets each trial against its first. Only one without a
# hold-out sees the validation images.
classes:
  ten: [n01443537, n02002724, n02231487, n02669723, n02909870, n03255030, n03770439, n04070727,
    n04398044, n07615774]
  forty: [n01443537, n01742172, n01784675, n01944390, n02002724, n02094433, n02123045, n02132136,
    n02231487, n02281406, n02410509, n02481823, n02669723, n02791270, n02814533, n02841315,
    n02909870, n02963159, n03026506, n03126707, n03255030, n03404251, n03584254, n03662601,
    n03770439, n03838899, n03937543, n03983396, n04070727, n04146614, n04259630, n04328186,
    n04398044, n04486054, n04532670, n04597913, n07615774, n07734744, n07871810, n09246464]
  others: [n03388043, n03400231, n03444034, n03544143, n03617480, n03649909, n03706229, n03763968,
    n03804744, n03837869, n03891332, n03930313, n03976657, n03980874, n04008634, n04067472,
    n04099969, n04133789, n04179913, n04254777, n04275548, n04311004, n04366367, n04376876,
    n04417672, n04465501, n04501370, n04532106, n04560804, n04596742, n07579787, n07614500,
    n07711569, n07720875, n07749582, n07768694, n07875152, n09193705, n09332890, n12267677]

stages:
  baseline:
    shared:
      - &small_baseline >-
        experiment=baseline data.image_size=32 data.holdout_per_class=50 data.workers=0
        data.classes=$ten
        train.epochs=12 train.eval_every=2 train.eval_train_images=0
        train.lr=0.01 train.clip_norm=null train.decay_biases=true
    trials:
      - train.clip_norm=null
      - train.clip_norm=5

  forty_baseline:
    shared:
      - *small_baseline
      - data.classes=$forty
    trials:
      - train.epochs=8
      - train.epochs=16
      - train.epochs=8 train.clip_norm=5

  softmax:
    shared:
      - &short_tiny >-
        experiment=tiny data.classes=$forty data.holdout_per_class=100
        train.epochs=5 train.warmup_epochs=1 train.eval_every=5 train.eval_train_images=0
        train.batch_size=100 train.lr=0.05 train.weight_decay=5e-4 network.dropout=[0.2,0.2,0.2]
        train.clip_norm=null network.loss_weights=[0.3,0.3,1] train.decay_biases=true
      - head=softmax softmax.lr_multiplier=0.05 softmax.label_smoothing=0.1
    trials:
      - softmax.label_smoothing=0.1
      - train.batch_size=50 train.weight_decay=2e-3
      - softmax.label_smoothing=0 train.clip_norm=2
      - train.clip_norm=2 train.weight_decay=5e-3 network.loss_weights=[1,1,1]
      - train.clip_norm=2 train.weight_decay=5e-3 network.loss_weights=[1,1,1] train.batch_size=50 softmax.lr_multiplier=0.3
      - train.clip_norm=2 train.weight_decay=5e-3 network.loss_weights=[1,1,1] softmax.lr_multiplier=0.015

  forest:
    shared:
      - *short_tiny
      - &first_forest >-
        forest.trees=10 forest.depth=8 forest.split_inputs=500 forest.inputs_per=tree
        forest.lr_multiplier=10 forest.init_scale=1 forest.initial_leaves=class_blocks
        forest.online_refresh=1000 forest.online_decay=0.8 forest.floor=1e-4
    trials:
      - forest.split_inputs=2064 forest.lr_multiplier=2
      - forest.split_inputs=2064 forest.lr_multiplier=2 train.lr=0.02 train.weight_decay=5e-3
      - forest.split_inputs=2064 forest.lr_multiplier=2 train.clip_norm=2
      - forest.split_inputs=2064 forest.lr_multiplier=2 train.clip_norm=2 train.weight_decay=5e-3 network.loss_weights=[1,1,1] forest.init_scale=0.3
      - forest.split_inputs=2064 forest.lr_multiplier=15 train.clip_norm=2 train.weight_decay=5e-3 network.loss_weights=[1,1,1] forest.init_scale=0.3 train.batch_size=50
      - forest.split_inputs=2064 forest.lr_multiplier=0.5 train.clip_norm=2 train.weight_decay=5e-3 network.loss_weights=[1,1,1] forest.online_decay=1

  softmax_links:
    shared:
      - *short_tiny
      - &best train.clip_norm=2 train.weight_decay=5e-3 network.loss_weights=[1,1,1]
      - head=softmax softmax.lr_multiplier=0.05 softmax.label_smoothing=0.1
    trials: &links ["", network.star_links=false]
    compare: true

  forest_links:
    shared:
      - *short_tiny
      - *best
      - *first_forest
      - forest.split_inputs=2064 forest.lr_multiplier=2 forest.init_scale=0.3
    trials: *links
    compare: true

  comparison:
    shared:
      - experiment=tiny data.classes=$forty train.eval_every=12 train.eval_train_images=0
      - train.decay_biases=true train.warmup_epochs=1
    trials:
      - head=softmax
      - head=forest
    seeds: 3

  softmax_25: # its loss is convex, so it needs fewer steps
    shared:
      - &stored >-
        experiment=paper backbone.name=resnet18 backbone.pretrained=true backbone.frozen=true
        backbone.taps=1 data.image_size=64 data.workers=0 data.holdout_per_class=100
        train.micro_batch_size=500 train.eval_train_images=0
      - &softmax head=softmax softmax.lr_multiplier=10
      - &classes_25 data.first_classes=25 train.batch_size=2500
    trials: &decays
      - data.train_per_class=100 train.epochs=300 train.eval_every=300 train.weight_decay=0.03,0.1,0.3
      - data.train_per_class=500 train.epochs=100 train.eval_every=100 train.warmup_epochs=2 train.weight_decay=0.01,0.03,0.1,0.3

  softmax_100:
    shared: [*stored, *softmax, &classes_100 data.first_classes=100 train.batch_size=10000]
    trials: *decays

  tree_25: # 1,300 steps, as have all the trees below
    shared:
      - *stored
      - &tree forest.trees=1 forest.max_norm=2 forest.fit_when=after
      - *classes_25
      - forest.depth=10
    trials: &turns
      - data.train_per_class=100 train.epochs=1300 train.eval_every=26 temperature=1,0.7,1.5
      - data.train_per_class=500 train.epochs=325 train.eval_every=7 temperature=1,0.7,1.5

  tree_100:
    shared: [*stored, *tree, *classes_100, forest.depth=12]
    trials: *turns

  ten_trees_25:
    shared: [*stored, *classes_25, data.train_per_class=100]
    trials:
      - head=softmax softmax.lr_multiplier=10 train.weight_decay=0.3 train.epochs=1300 train.eval_every=1300
      - forest.depth=10 forest.max_norm=2 forest.fit_when=after train.epochs=13000 train.eval_every=1000
    seeds: 3

  lenet: # a small network that learns, on other classes than `forty`'s
    shared:
      - >-
        experiment=paper backbone.name=lenet backbone.taps=1 data.image_size=28 data.workers=0
        data.classes=$others data.holdout_per_class=100 forest.depth=9 train.batch_size=500
        train.micro_batch_size=500 train.epochs=9 train.warmup_epochs=1 train.eval_every=3
        train.eval_train_images=0
    trials:
      - head=softmax
      - forest.fit_when=after
      - forest.fit_when=before
      - forest.catch_up_steps=0
    compare: true

  forty:
    shared:
      - >-
        experiment=paper data.image_size=32 data.holdout_per_class=50 data.workers=0
        data.classes=$forty forest.depth=9 train.batch_size=1000 train.micro_batch_size=1000
        train.epochs=16 train.eval_every=4 train.eval_train_images=0 train.warmup_epochs=2
        train.decay_biases=true
    trials:
      - head=softmax
      - forest.max_norm=2 forest.fit_when=after
    compare: true

  full_size_softmax: # its loss is convex, so small batches reach the same minimum sooner
    shared:
      - *stored
      - train.warmup_epochs=1
      - &thousand data.root=THOUSAND data.holdout_per_class=10
      - head=softmax train.batch_size=2000 train.micro_batch_size=2000 train.epochs=15
      - train.eval_every=15 softmax.lr_multiplier=3
    trials:
      - train.weight_decay=5e-4,2e-3,1e-2
      - train.weight_decay=2e-3,1e-2 network.dropout=[0,0,0]
      - train.weight_decay=2e-3,5e-3 train.epochs=45 train.eval_every=45
      - train.weight_decay=3e-3,7e-3 train.epochs=45 train.eval_every=45 softmax.lr_multiplier=10

  full_size: # the best of those, and the first steps of a tree, on the validation images
    shared: [*stored, *thousand, train.micro_batch_size=2000]
    trials:
      - >-
        head=softmax train.batch_size=2000 train.warmup_epochs=1 train.epochs=45
        train.eval_every=45 softmax.lr_multiplier=10 train.weight_decay=0.007 split=val
      - >-
        forest.trees=1 forest.max_norm=2 forest.fit_when=after forest.depth=15
        forest.routing_cache_gib=13 train.epochs=1300 train.eval_every=26 train.max_steps=208
        split=val
    compare: true

  full_size_holdout:
    shared: [*stored, *thousand, *tree, train.micro_batch_size=2000]
    trials:
      - >-
        forest.depth=15 forest.routing_cache_gib=13 train.epochs=1300 train.eval_every=26
        train.max_steps=208
