# @package _global_
{"tasks": {"colour": {"kind": "classification", "class_weights": {"red": 3.0}, "train": "data/colour.train.jsonl", "val": "data/colour.val.jsonl"}}}