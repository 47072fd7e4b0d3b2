# @package _global_
# A GPU with bfloat16 and 40 GB or more, such as an A100 or an H100.
defaults:
  - auto@cluster
  - _self_

device: cuda
precision: bfloat16
forest:
  routing_cache_gib: 13 # the whole of a published step, even on one rank
train:
  micro_batch_size: 256
data:
  workers: 8
