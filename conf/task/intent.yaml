# @package _global_
tasks:
  intent:
    kind: classification
    train: ${example:intent/train.csv}
    val: ${example:intent/val.csv}
    text: text
    label: label
