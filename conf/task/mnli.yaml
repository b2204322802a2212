# @package _global_
tasks:
  mnli:
    kind: classification
    train: ${glue:mnli,train,MNLI/train.tsv}
    val:
      matched: ${glue:mnli,validation_matched,MNLI/dev_matched.tsv}
      mismatched: ${glue:mnli,validation_mismatched,MNLI/dev_mismatched.tsv}
    text: "${glue_column:[premise, hypothesis],[sentence1, sentence2]}"
    label: ${glue_column:label,gold_label}
    labels: [entailment, neutral, contradiction]
