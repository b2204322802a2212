# @package _global_
tasks:
  stsb:
    kind: regression
    train: ${glue:stsb,train,STS-B/train.tsv}
    val: ${glue:stsb,validation,STS-B/dev.tsv}
    text: [sentence1, sentence2]
    label: ${glue_column:label,score}
