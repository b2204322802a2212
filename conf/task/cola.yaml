# @package _global_
tasks:
  cola:
    kind: classification
    train: ${glue:cola,train,CoLA/train.tsv}
    val: ${glue:cola,validation,CoLA/dev.tsv}
    text: ${glue_column:sentence,3}
    label: ${glue_column:label,1}
    labels: [unacceptable, acceptable]
    metric: mcc
