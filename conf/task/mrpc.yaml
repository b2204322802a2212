# @package _global_
tasks:
  mrpc:
    kind: classification
    train: ${glue:mrpc,train,MRPC/train.tsv}
    val: ${glue:mrpc,validation,MRPC/dev.tsv}
    text: "${glue_column:[sentence1, sentence2],['#1 String', '#2 String']}"
    label: ${glue_column:label,Quality}
    labels: [not_equivalent, equivalent]
    metric: f1
    options: { positive: equivalent } # as GLUE scores it, though it is the commoner label
