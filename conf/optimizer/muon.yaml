_target_: lightning_diffusion.training.muon.Muon
lr: 1.0e-4  # on AdamW's scale
momentum: 0.95
ns_steps: 5
weight_decay: 0.0
# Of the AdamW that trains embeddings, the output layer, biases and gains:
betas: [0.9, 0.999]
eps: 1.0e-8
