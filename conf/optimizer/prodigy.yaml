_target_: prodigyopt.Prodigy
lr: 1.0  # It finds its own step size.
betas: [0.9, 0.99]
weight_decay: 0.0
d_coef: 1.0
decouple: true
use_bias_correction: true
safeguard_warmup: true
