# @package _global_
# Part of speed=gpu.
model:
  kernels: auto
