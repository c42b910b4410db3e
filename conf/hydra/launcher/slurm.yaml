# One SLURM job for each job of a sweep. Any key of submitit's launcher can be set, as in hydra.launcher.partition=gpu.
defaults:
  - submitit_slurm

name: lightning-diffusion
nodes: ${slurm_count:${trainer.num_nodes},num_nodes}
tasks_per_node: ${slurm_count:${trainer.devices},devices}
gpus_per_node: ${slurm_gpus:${trainer.accelerator},${.tasks_per_node}}
timeout_min: 1440
signal_delay_s: 300    # the time left for a save
max_num_timeout: 1000  # covers a signal that comes before training has taken over the handlers
stderr_to_stdout: true
additional_parameters:
  requeue: true
setup:
  - export SLURM_KILL_BAD_EXIT=1
