# @package _global_
tasks:
  reviews:
    kind: classification
    train: reviews.csv
    val: 0.1
    text: review
    label: sentiment
