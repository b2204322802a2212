# @package _global_
# Intents and slots of SNIPS, trained jointly. data.root is a folder that holds snips/.
defaults:
  - override /task: []

model:
  encoder: distilbert/distilbert-base-uncased
tasks:
  intent:
    kind: classification
    train: snips/train.jsonl
    val: snips/dev.jsonl
    test: snips/test.jsonl
    label: intent
  slots:
    kind: tagging
    joins: intent
    label: slots
optim:
  lr: 1e-4
trainer:
  max_epochs: 5
