# @package _global_
tasks:
  similarity:
    kind: regression
    train: ${example:similarity/train.tsv}
    val: ${example:similarity/val.tsv}
    text: [sentence1, sentence2]
    label: score
