# @package _global_
tasks:
  sst2:
    kind: classification
    train: ${glue:sst2,train,SST-2/train.tsv}
    val: ${glue:sst2,validation,SST-2/dev.tsv}
    text: sentence
    label: label
    labels: [negative, positive]
