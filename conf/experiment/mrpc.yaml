# @package _global_
# The settings of the transformers library's GLUE example.
defaults:
  - override /model: bert_base
  - override /task: mrpc

model:
  encoder: google-bert/bert-base-cased
data:
  max_length: 128
optim:
  lr: 2e-5
trainer:
  max_epochs: 3
checkpoint:
  select: last
