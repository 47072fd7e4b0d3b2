# The trials of docs/results.md. Each is `shared` plus its own overrides, which win.
# Every setting that a stage studies is spelt out, so that a change of preset changes no trial.
rates:
  shared: &small_paper
    - experiment=paper data.image_size=32 data.holdout_per_class=50 data.workers=0
    - &ten data.classes=[n01443537,n02002724,n02231487,n02669723,n02909870,n03255030,n03770439,n04070727,n04398044,n07615774]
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
    - *ten
    - train.epochs=12 train.eval_every=2 train.eval_train_images=0
    - train.lr=0.01 train.clip_norm=null
  trials:
    - train.clip_norm=null
    - train.clip_norm=5
