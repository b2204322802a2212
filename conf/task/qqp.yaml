# @package _global_
tasks:
  qqp:
    kind: classification
    train: ${glue:qqp,train,QQP/train.tsv}
    val: ${glue:qqp,validation,QQP/dev.tsv}
    text: [question1, question2]
    label: ${glue_column:label,is_duplicate}
    labels: [not_duplicate, duplicate]
    metric: f1
