# @package _global_
# CSV and TensorBoard logs are always written. This adds no other.
