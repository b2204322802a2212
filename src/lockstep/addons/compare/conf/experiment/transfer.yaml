# @package _global_
# For `compare`: RTE, MRPC and STS-B alone, mixed, and (with then_alone=true) mixed and then alone.
defaults:
  - override /model: minilm
  - override /task: [rte, mrpc, stsb]

trainer:
  max_epochs: 1
  check_val_every_n_epoch: null
checkpoint:
  select: last
