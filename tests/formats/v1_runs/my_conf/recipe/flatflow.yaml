# @package _global_
# my_conf/recipe/flatflow.yaml
recipe: flatflow
required: [data.root]
model: {_target_: flatflow.FlatModule, width: 512}
data: {_target_: flatflow.FlatData, root: null, resolution: 8, batch_size: 32, num_workers: 0}
optimizer: {lr: 1.0e-3}
