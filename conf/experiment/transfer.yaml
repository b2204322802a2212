# @package _global_
# For `compare`: RTE, MRPC and STS-B alone, mixed, and (with then_alone=true) mixed and then alone.
defaults:
  - override /model: tiny
  - override /task: [rte, mrpc, stsb]

optim:
  lr: 2e-4
trainer:
  max_epochs: 2
  check_val_every_n_epoch: null
checkpoint:
  select: last
