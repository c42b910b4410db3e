#!/usr/bin/env bash
# With the project's environment active, and one task for each GPU:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 slurm/train.sbatch \
#       experiment=maskdit_imagenet256 data.root=/data/imagenet-latents
#
# Five minutes before the time limit, and on preemption, the run saves and the job queues itself again.
#
#SBATCH --job-name=lightning-diffusion
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"  # Some versions of srun do not inherit it.
srun --kill-on-bad-exit=1 lightning-diffusion train trainer.devices=auto "$@"
