# @package _global_
model:
  encoder: sentence-transformers/all-MiniLM-L6-v2
