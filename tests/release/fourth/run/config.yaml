format_version: 1
experiment: paper
run_dir: /tmp/fourth/run
init_from: null
seed: 0
device: cpu
precision: float32
deterministic: false
head: forest
evaluate: false
planned:
- train.micro_batch_size
- forest.routing_cache_gib
data:
  root: /tmp/fourth/vectors.npz
  val_root: null
  builtin: null
  image_size: 100
  train_crop: resize
  eval_crop: resize
  crop_fraction: 0.875
  min_crop_area: 0.08
  interpolation: bilinear
  flip: false
  as_viewed: false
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
  relative_to: null
network:
  star_links: true
  side_layers: true
  normalize_features: false
  standardize_features: true
  dropout:
  - 0.7
  - 0.7
  - 0.4
  loss_weights:
  - 0.3
  - 0.3
  - 1.0
  predict: mean
forest:
  trees: 2
  depth: 3
  split_inputs: 500
  inputs_per: node
  init_scale: 0.3
  lr_multiplier: 3.0
  level_gain: 2.0
  max_norm: 2.0
  reference_trees: 10
  trees_per_step: one
  catch_up_steps: 3
  catch_up_turns: 10
  initial_leaves: uniform
  leaf_schedule: batch
  leaf_iterations: 20
  fit_from: last
  fit_when: after
  scouts: 8
  online_refresh: 1000
  online_decay: 0.8
  floor: 0.0001
  routing_cache_gib: 1.25
  kernel: auto
softmax:
  lr_multiplier: 1.0
  label_smoothing: 0.0
train:
  epochs: 2
  max_steps: 2
  batch_size: 20
  micro_batch_size: 50
  statistics_samples: 2000
  optimizer: sgd
  lr: 0.05
  momentum: 0.9
  weight_decay: 0.0002
  decay_biases: false
  bias_lr_multiplier: 1.0
  weight_decay_samples: null
  warmup_share: 0.02
  warmup_epochs: null
  schedule: cosine
  step_epochs: 8
  step_factor: 0.96
  clip_norm: 5.0
  eval_every: 5
  eval_train_images: 10000
  stop_if_dead: true
checkpoint:
  every_minutes: 30.0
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
