# @package _global_
tasks:
  rte:
    kind: classification
    train: ${glue:rte,train,RTE/train.tsv}
    val: ${glue:rte,validation,RTE/dev.tsv}
    text: [sentence1, sentence2]
    label: label
    labels: [entailment, not_entailment]
