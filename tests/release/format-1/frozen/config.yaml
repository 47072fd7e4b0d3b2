format_version: 1
experiment: demo
run_dir: /data/runs/frozen
seed: 0
device: cpu
precision: float32
deterministic: false
head: forest
evaluate: false
data:
  root: /data/pictures
  val_root: null
  builtin: digits
  image_size: 32
  train_crop: resize
  eval_crop: resize
  crop_fraction: 0.875
  min_crop_area: 0.08
  interpolation: bilinear
  flip: false
  first_classes: null
  classes: null
  train_per_class: null
  val_per_class: null
  holdout_per_class: 0
  loader: torch
  workers: 0
  max_unreadable: 100
  cache_dir: null
  stage_dir: null
backbone:
  name: test_efficientnet_gn
  batch_norm: true
  pretrained: false
  frozen: true
  init_from: null
  taps: 1
  compile: false
network:
  star_links: true
  side_layers: false
  normalize_features: true
  dropout:
  - 0.2
  - 0.2
  - 0.2
  loss_weights:
  - 0.3
  - 0.3
  - 1.0
  predict: mean
forest:
  trees: 2
  depth: 3
  split_inputs: 12
  inputs_per: tree
  init_scale: 1.0
  lr_multiplier: 10.0
  trees_per_step: all
  initial_leaves: class_blocks
  leaf_schedule: online
  leaf_iterations: 20
  online_refresh: 15
  online_decay: 0.8
  floor: 0.0001
  routing_cache_gib: 1.25
  kernel: auto
softmax:
  lr_multiplier: 0.05
  label_smoothing: 0.0
train:
  epochs: 2
  max_steps: 2
  batch_size: 9
  micro_batch_size: 5
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0005
  warmup_epochs: 1.0
  schedule: cosine
  step_epochs: 8
  step_factor: 0.96
  clip_norm: null
  eval_every: 1
  eval_train_images: 4
checkpoint:
  every_minutes: 1.0
  every_steps: null
  keep: 2
  background: true
cluster:
  memory_gib: null
  timeout_minutes: 30.0
wandb:
  mode: disabled
  project: dndfnet
  entity: null
  every_steps: 1
