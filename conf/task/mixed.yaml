# @package _global_
# Three small, model-labelled sets that ship with Lockstep.
defaults:
  - intent
  - ner
  - similarity
