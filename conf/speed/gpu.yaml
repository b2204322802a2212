# @package _global_
# For Ampere GPUs or newer. None of this has run on a GPU yet: check it with `doctor` and the benchmark.
trainer:
  precision: bf16-mixed
data:
  micro_batch_tokens: 32768
model:
  kernels: auto
  attention: flash # this and optim.fused are for where the fused kernels do not apply
optim:
  fused: true
