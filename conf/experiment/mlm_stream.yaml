# @package _global_
# Masked LM on text that is read as it is needed: tasks.mlm.train='corpus/*.txt.gz' tasks.mlm.val=held.txt
defaults:
  - override /model: bert_base
  - override /task: mlm

trainer:
  max_steps: 1000
  val_check_interval: 250
