# @package _global_
# A class, entities and the links between them, from one file.
tasks:
  entities:
    kind: spans
    train: ${example:repairs/train.jsonl}
    val: ${example:repairs/val.jsonl}
  links:
    kind: relations
    joins: entities
  status:
    kind: classification
    joins: entities
    label: status
