# @package _global_
# For a run with data.class_word.
model:
  preservation_weight: 1.0
