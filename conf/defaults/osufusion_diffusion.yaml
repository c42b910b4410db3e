# @package _global_
# The recipe's time shift is for a flow.
sample:
  mu: 0.0
  guidance: 2.0
