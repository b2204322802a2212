# @package _global_
model:
  encoder: google-bert/bert-base-uncased
