format_version: 1
experiment: probe
run_dir: /var/tmp/third/study/forest
init_from: null
seed: 0
device: cpu
precision: float32
deterministic: false
head: forest
evaluate: false
planned: []
data:
  root: /var/tmp/third/vectors.npz
  val_root: null
  builtin: null
  image_size: 224
  train_crop: center
  eval_crop: center
  crop_fraction: 0.875
  min_crop_area: 0.08
  interpolation: bilinear
  flip: false
  as_viewed: true
  fill:
  - 124
  - 116
  - 104
  first_classes: null
  classes: null
  train_per_class: null
  val_per_class: null
  holdout_per_class: 0
  holdout_share: null
  skip_suffixes: []
  loader: torch
  workers: 4
  max_unreadable: 100
  cache_dir: null
  stage_dir: null
backbone:
  name: none
  batch_norm: false
  pretrained: false
  frozen: false
  frozen_statistics: false
  init_from: null
  lr_multiplier: 1.0
  taps: 1
  compile: false
  store_features: true
  embedding: true
  inputs: 6
network:
  star_links: true
  side_layers: false
  normalize_features: false
  standardize_features: true
  dropout:
  - 0.0
  - 0.0
  - 0.0
  loss_weights:
  - 0.3
  - 0.3
  - 1.0
  predict: mean
forest:
  trees: 2
  depth: 3
  split_inputs: 500
  inputs_per: tree
  init_scale: 0.1
  lr_multiplier: 69.3
  level_gain: 1.0
  reference_trees: 10
  trees_per_step: all
  catch_up_steps: 0
  catch_up_turns: null
  initial_leaves: class_blocks
  leaf_schedule: online
  leaf_iterations: 20
  fit_from: uniform
  scouts: null
  online_refresh: 20
  online_decay: 0.8
  floor: 0.0001
  routing_cache_gib: 1.25
  kernel: auto
softmax:
  lr_multiplier: 2.0
  label_smoothing: 0.0
train:
  epochs: 2
  max_steps: null
  batch_size: 12
  micro_batch_size: 200
  optimizer: sgd
  lr: 0.05
  momentum: 0.9
  weight_decay: 0.04
  decay_biases: false
  bias_lr_multiplier: 1.0
  weight_decay_samples: 5000
  warmup_epochs: 1.0
  schedule: cosine
  step_epochs: 8
  step_factor: 0.96
  clip_norm: null
  eval_every: 5
  eval_train_images: 12
  stop_if_dead: true
checkpoint:
  every_minutes: 10.0
  every_steps: null
  keep: 2
  keep_every_epochs: null
  background: true
cluster:
  memory_gib: null
  timeout_minutes: 30.0
  layout: auto
wandb:
  mode: disabled
  project: dndfnet
  entity: null
  every_steps: 1
