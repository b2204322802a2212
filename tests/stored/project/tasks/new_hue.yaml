# @package _global_
{"tasks": {"hue": {"kind": "classification", "train": "data/new_hues.jsonl", "val": 0.25}}}