# @package _global_
# For Ampere GPUs or newer. None of this has run on a GPU yet: check it with `doctor` and the benchmark.
trainer:
  precision: bf16-mixed
model:
  attention: flash
optim:
  fused: true
