# @package _global_
# A key that you set yourself wins. None of this has run on a GPU yet: check it with `make gpu-check`.
defaults:
  - optional addon: gpu # what an add-on brings for speed, such as fused kernels

trainer:
  precision: auto # bf16-mixed from Ampere on, 16-mixed on a T4 or V100, and float32 with no GPU
data:
  micro_batch_tokens: auto # up to 32,768, by the GPU's memory and the encoder's size
model:
  attention: auto # flash from Ampere on; this and optim.fused are for where no fused kernels apply
optim:
  fused: true
