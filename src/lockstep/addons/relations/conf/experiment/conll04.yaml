# @package _global_
# Entities and relations of CoNLL04, end to end. data.root is a folder that holds conll04/.
defaults:
  - override /task: []

model:
  encoder: bert-base-cased
  freeze: 4 # a step costs a quarter less
tasks:
  entities:
    kind: spans
    train: [conll04/train.jsonl, conll04/dev.jsonl]
    test: conll04/test.jsonl
  relations:
    kind: relations
    joins: entities
    loss_weight: 3
data:
  batch_size: 8
optim:
  lr: 5e-5 # as SpERT has
trainer:
  max_epochs: 20 # as SpERT has
