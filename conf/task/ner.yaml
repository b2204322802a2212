# @package _global_
tasks:
  ner:
    kind: tagging
    train: ${example:ner/train.conll}
    val: ${example:ner/val.conll}
