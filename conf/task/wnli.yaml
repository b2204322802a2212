# @package _global_
tasks:
  wnli:
    kind: classification
    train: ${glue:wnli,train,WNLI/train.tsv}
    val: ${glue:wnli,validation,WNLI/dev.tsv}
    text: [sentence1, sentence2]
    label: label
    labels: [not_entailment, entailment]
