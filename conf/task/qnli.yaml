# @package _global_
tasks:
  qnli:
    kind: classification
    train: ${glue:qnli,train,QNLI/train.tsv}
    val: ${glue:qnli,validation,QNLI/dev.tsv}
    text: [question, sentence]
    label: label
    labels: [entailment, not_entailment]
