# @package _global_
# A few steps and a validation, to see that everything is wired up.
trainer:
  max_steps: 6
  limit_val_batches: 2
  log_every_n_steps: 1
data:
  batch_size: 8
  num_workers: 0
