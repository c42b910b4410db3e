# Any other argument of Lightning's Trainer can be given as trainer.<name>=...
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: auto
max_steps: 1000
accumulate_grad_batches: 1
gradient_clip_val: null
