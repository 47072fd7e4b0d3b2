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

stages:
  pilot:
    shared:
      - &small_paper >-
        experiment=paper data.image_size=32 data.holdout_per_class=50 data.workers=0
        data.classes=$ten
        forest.depth=8 train.batch_size=500 train.micro_batch_size=500 train.epochs=12
        train.eval_every=4 train.eval_train_images=0
        train.lr=0.05 train.warmup_epochs=2 train.clip_norm=5
        network.standardize_features=true forest.lr_multiplier=3 forest.init_scale=0.3
        forest.level_gain=1 forest.catch_up_steps=0 forest.scouts=null train.decay_biases=true
    trials:
      - head=softmax
      - forest.trees=1
      - forest.trees=3
      - forest.trees=10
    seeds: 2

  robustness:
    shared: [*small_paper, forest.trees=1 train.epochs=4 train.warmup_epochs=1]
    trials:
      - network.standardize_features=false forest.fit_from=uniform forest.lr_multiplier=10 forest.init_scale=1
      - forest.depth=6
      - forest.depth=12
      - train.lr=0.005
      - train.lr=0.25
      - forest.init_scale=0.03
      - forest.depth=6 train.batch_size=125 train.epochs=9

  long_pilot:
    shared: [*small_paper, train.epochs=24 train.eval_every=8]
    trials:
      - head=softmax
      - forest.trees=10

  fitted:
    shared:
      - >-
        experiment=paper data.image_size=32 data.workers=0 train.eval_train_images=1000
        train.lr=0.05 train.clip_norm=5 train.decay_biases=false
      - >-
        data.classes=$ten data.holdout_per_class=200 forest.depth=8 train.batch_size=500
        train.micro_batch_size=500 train.epochs=28 train.warmup_epochs=3 train.eval_every=14
    trials:
      - head=softmax
      - >-
        forest.lr_multiplier=3 forest.init_scale=0.3 forest.level_gain=2
        forest.catch_up_steps=3 forest.catch_up_turns=10 forest.scouts=null
    seeds: 3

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

  forty_paper:
    shared:
      - *small_paper
      - data.classes=$forty forest.depth=9
      - train.batch_size=1000 train.micro_batch_size=1000 train.epochs=16
    trials:
      - head=softmax
      - head=forest
      - head=forest forest.level_gain=2
      - head=forest forest.level_gain=2 forest.catch_up_steps=3 forest.catch_up_turns=10 forest.scouts=8
      - head=forest forest.level_gain=2 forest.catch_up_steps=3 forest.catch_up_turns=10 forest.scouts=8 temperature=2,6
    compare: true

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
      - train.decay_biases=true
    trials:
      - head=softmax
      - head=forest
    seeds: 3

  rung_25:
    shared:
      - &rung >-
        experiment=paper backbone.name=resnet18 backbone.pretrained=true backbone.frozen=true
        backbone.taps=1 data.image_size=64 data.workers=0 data.holdout_per_class=100
        train.micro_batch_size=500 train.epochs=12 train.warmup_epochs=1 train.eval_every=3
        train.eval_train_images=0 train.lr=0.05 forest.trees=1 forest.init_scale=0.3
        forest.lr_multiplier=3 forest.level_gain=2 forest.scouts=null train.decay_biases=true
      - data.first_classes=25 forest.depth=10 train.batch_size=2500
    trials:
      - forest.level_gain=1 forest.lr_multiplier=3,10,30
      - forest.level_gain=1.4 forest.lr_multiplier=3,10
      - forest.lr_multiplier=1,3,10
      - forest.init_scale=0.03,1
      - forest.level_gain=2.8 forest.lr_multiplier=1
      - &adamw forest.level_gain=1 train.optimizer=adamw train.lr=0.002
      - head=softmax softmax.lr_multiplier=1,3,10,30 train.weight_decay=2e-4,2e-2,1e-1

  rung_50:
    shared: [*rung, data.first_classes=50 forest.depth=11 train.batch_size=5000]
    trials:
      - forest.level_gain=1 forest.lr_multiplier=3,10,30
      - forest.lr_multiplier=1,3,10
      - forest.init_scale=0.03
      - *adamw
      - head=softmax softmax.lr_multiplier=3,10,30,100 train.weight_decay=2e-4,1e-1

  rung_100:
    shared: [*rung, data.first_classes=100 forest.depth=12 train.batch_size=10000]
    trials:
      - forest.level_gain=1 forest.lr_multiplier=3,30
      - forest.lr_multiplier=1.5,3
      - forest.init_scale=0.03
      - *adamw
      - head=softmax softmax.lr_multiplier=3,10,30 train.weight_decay=2e-4,1e-1

  rung_200:
    shared: [*rung, data.first_classes=200 forest.depth=13 train.batch_size=20000]
    trials:
      - forest.lr_multiplier=3,1.5
      - head=softmax softmax.lr_multiplier=10,30 train.weight_decay=2e-4,1e-1

  ten_trees:
    shared:
      - *rung
      - data.first_classes=100 forest.depth=12 train.batch_size=10000
      - train.epochs=75 train.eval_every=15
    trials:
      - head=softmax softmax.lr_multiplier=3,10 train.weight_decay=0.1
      - forest.trees=10

  rungs_by_class:
    shared: [*rung, forest.scouts=8]
    trials: &rungs
      - data.first_classes=25 forest.depth=10 train.batch_size=2500
      - data.first_classes=50 forest.depth=11 train.batch_size=5000
      - data.first_classes=100 forest.depth=12 train.batch_size=10000

  rung_200_by_class:
    shared: [*rung, forest.scouts=8]
    trials:
      - data.first_classes=200 forest.depth=13 train.batch_size=20000

  ladder_by_class:
    shared: [*rung, forest.scouts=8 split=val]
    trials: *rungs

  ladder: # runs above, now on the validation images: the best softmax, the floor's rule, one rate
    shared: [*rung, split=val]
    trials:
      - data.first_classes=25 forest.depth=10 train.batch_size=2500 head=softmax softmax.lr_multiplier=3 train.weight_decay=0.0002
      - data.first_classes=25 forest.depth=10 train.batch_size=2500 forest.level_gain=2,1
      - data.first_classes=50 forest.depth=11 train.batch_size=5000 head=softmax softmax.lr_multiplier=10 train.weight_decay=0.1
      - data.first_classes=50 forest.depth=11 train.batch_size=5000 forest.level_gain=2,1
      - data.first_classes=100 forest.depth=12 train.batch_size=10000 head=softmax softmax.lr_multiplier=30 train.weight_decay=0.1
      - data.first_classes=100 forest.depth=12 train.batch_size=10000 forest.level_gain=2,1

  entropy:
    shared: [*rung, data.first_classes=25 forest.depth=10 train.batch_size=2500]
    trials:
      - forest.fit_from=uniform forest.leaf_iterations=1,3,20
      - ""

  scouts:
    shared: [*rung, data.first_classes=50 forest.depth=11 train.batch_size=5000]
    trials:
      - forest.scouts=null,0,8

  top_rung_softmax: # its loss is convex, so small batches reach the same minimum sooner
    shared:
      - *rung
      - &thousand data.root=THOUSAND data.holdout_per_class=10 train.decay_biases=false
      - head=softmax train.batch_size=2000 train.micro_batch_size=2000 train.epochs=15
      - train.eval_every=15 softmax.lr_multiplier=3
    trials:
      - train.weight_decay=5e-4,2e-3,1e-2
      - train.weight_decay=2e-3,1e-2 network.dropout=[0,0,0]
      - train.weight_decay=2e-3,5e-3 train.epochs=45 train.eval_every=45
      - train.weight_decay=3e-3,7e-3 train.epochs=45 train.eval_every=45 softmax.lr_multiplier=10

  top_rung_tree:
    shared:
      - *rung
      - *thousand
      - >-
        head=forest forest.depth=15 forest.scouts=8 forest.routing_cache_gib=13
        train.batch_size=100000 train.micro_batch_size=2000
        train.epochs=1300 train.warmup_epochs=2 train.eval_every=100
    trials:
      - ""
      - temperature=2,3,4,6,9

  top_rung_holdout: # the two stages' best, beside the tree as it was trained
    shared: [*rung, *thousand]
    trials: &best_of_the_top_rung
      - head=forest forest.depth=15 forest.scouts=8 forest.routing_cache_gib=13 train.batch_size=100000 train.micro_batch_size=2000 train.epochs=1300 train.warmup_epochs=2 train.eval_every=100
      - head=forest forest.depth=15 forest.scouts=8 forest.routing_cache_gib=13 train.batch_size=100000 train.micro_batch_size=2000 train.epochs=1300 train.warmup_epochs=2 train.eval_every=100 temperature=6
      - head=softmax train.batch_size=2000 train.micro_batch_size=2000 train.epochs=45 train.eval_every=45 softmax.lr_multiplier=10 train.weight_decay=0.007
    figure: [One tree, Its last step with temperature=6, The tuned softmax's last step]

  top_rung:
    shared: [*rung, *thousand, split=val]
    trials: *best_of_the_top_rung
    compare: true

  all_trees:
    shared: [*rung, data.first_classes=100 forest.depth=12 train.batch_size=10000]
    trials:
      - forest.trees=10 forest.trees_per_step=all forest.lr_multiplier=30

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

  unbounded_25:
    shared: [*stored, *tree, *classes_25, forest.depth=10 forest.max_norm=null]
    trials:
      - data.train_per_class=100 train.epochs=1300 train.eval_every=26

  ten_trees_25:
    shared: [*stored, *classes_25, data.train_per_class=100]
    trials:
      - head=softmax softmax.lr_multiplier=10 train.weight_decay=0.3 train.epochs=1300 train.eval_every=1300
      - forest.depth=10 forest.max_norm=2 forest.fit_when=after train.epochs=13000 train.eval_every=1000
    seeds: 3

  forty:
    shared:
      - >-
        experiment=paper data.image_size=32 data.holdout_per_class=50 data.workers=0
        data.classes=$forty forest.depth=9 train.batch_size=1000 train.micro_batch_size=1000
        train.epochs=16 train.eval_every=4 train.eval_train_images=0 train.warmup_epochs=2
        train.decay_biases=true
    trials:
      - forest.max_norm=2 forest.fit_when=after

  full_size_tree:
    shared:
      - *stored
      - *tree
      - >-
        data.root=THOUSAND data.holdout_per_class=10 forest.depth=15 forest.routing_cache_gib=13
        train.micro_batch_size=2000 train.epochs=1300 train.eval_every=26 train.max_steps=208
    trials:
      - ""
      - split=val
