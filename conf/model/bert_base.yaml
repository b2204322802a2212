# @package _global_
model:
  encoder: google-bert/bert-base-uncased
optim:
  lr: 3e-5
