# @package _global_
# The paper's class of hardware: float32 and 12 GB a rank, on whatever device there is.
defaults:
  - auto@cluster
  - _self_

precision: float32
cluster:
  memory_gib: 11.17 # 12 GB
