_target_: transformers.optimization.Adafactor
lr: 1.0e-4
weight_decay: 0.0
# With these off, `lr` and the schedule apply as they do for AdamW.
scale_parameter: false
relative_step: false
warmup_init: false
