# @package _global_
# Entities and relations of CoNLL04, end to end. data.root is a folder that holds conll04/.
defaults:
  - override /task: []

model:
  encoder: google-bert/bert-base-cased
tasks:
  entities:
    kind: spans
    train: [conll04/train.jsonl, conll04/dev.jsonl]
    test: conll04/test.jsonl
  relations:
    kind: relations
    joins: entities
data:
  batch_size: 8
optim:
  lr: 5e-5
trainer:
  max_epochs: 10
