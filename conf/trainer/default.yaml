# Any other argument of Lightning's Trainer can be given as trainer.<name>=...
accelerator: auto
devices: 1  # per node: a count, a list of GPUs, or auto
num_nodes: auto  # as many as SLURM or torchrun started
strategy: auto  # or ddp, fsdp
precision: auto  # or 32, bf16-mixed, bf16-true, 16-mixed, fp8
max_steps: 1000
accumulate_grad_batches: 1
gradient_clip_val: null
