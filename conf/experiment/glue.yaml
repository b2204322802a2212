# @package _global_
# All nine GLUE tasks, from the hub or from glue.dir=glue_data. For fewer: 'task=[rte,mrpc]'.
defaults:
  - override /model: bert_base
  - override /task: [cola, sst2, mrpc, qqp, stsb, mnli, qnli, rte, wnli]

trainer:
  max_epochs: 3
