# @package _global_
# Banking77, WNUT-17 and STS-B, from a folder given as data.root.
defaults:
  - override /model: tiny
  - override /task: []
  - override /mixing: proportional

tasks:
  intent:
    kind: classification
    train: banking77/train.csv
    val: banking77/test.csv
    text: text
    label: category
  ner:
    kind: tagging
    train: wnut17/wnut17train.conll
    val: wnut17/emerging.dev.conll
  similarity:
    kind: regression
    train: glue/STS-B/train.tsv
    val: glue/STS-B/dev.tsv
    text: [sentence1, sentence2]
    label: score
trainer:
  max_steps: 1950
