# @package _global_
# For Ampere GPUs or newer. None of this has run on a GPU yet: check it with `make gpu-check`.
defaults:
  - optional addon: gpu # what an add-on brings for speed, such as fused kernels

trainer:
  precision: bf16-mixed
data:
  micro_batch_tokens: 32768
model:
  attention: flash # this and optim.fused are for where no fused kernels apply
optim:
  fused: true
