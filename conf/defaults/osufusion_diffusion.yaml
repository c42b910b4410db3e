# @package _global_
# The recipe's time shift is for a flow.
sample:
  mu: 0.0
  rhythm_temperature: 1.0
