# @package _global_
model:
  rank: 32  # as its authors advise
