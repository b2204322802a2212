# @package _global_
tasks:
  mlm:
    kind: mlm
    train: train.txt
    val: valid.txt
    streaming: true
