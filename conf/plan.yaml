defaults:
  - train
  - plan_keys
  - _self_
