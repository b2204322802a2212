# @package _global_
# Long texts from a CSV with the columns review and sentiment: tasks.reviews.train=my.csv
defaults:
  - override /task: reviews

data:
  micro_batch_size: 8
trainer:
  max_epochs: 3
