# Train a model, or resume the run in run_dir.
#
#   lightning-diffusion train recipe=maskdit
#   lightning-diffusion train recipe=maskdit data.root=photos data.batch_size=32 optimizer.lr=3e-4 run_dir=runs/photos
#   lightning-diffusion train experiment=maskdit_imagenet256 data.root=/data/imagenet-latents
#   lightning-diffusion train -m recipe=maskdit optimizer.lr=1e-4,3e-4 trainer.devices=8
#
# A recipe adds data.* (root, batch_size, num_workers, resolution, ...) and model.*. trainer.* takes Lightning's
# arguments (max_steps, devices, precision, ...). Add --cfg to any command to list all of its keys, and
# --config-dir <folder> for recipes and experiments of your own.

defaults:
  - _self_
  - trainer: default
  - optimizer: adamw
  - callbacks: default
  - logger: tensorboard
  - recipe: null
  - experiment: null

recipe: null                     # a small model on built-in data, until data.root names yours
run_dir: runs/${recipe}          # the same command with the same folder resumes
seed: 0
init_from: null                  # a checkpoint, run folder, export or LoRA file whose weights start a new run
init_optimizer: false            # take its optimizer state too; the step and the schedule still start again
save_every: 1000                 # in optimizer steps; 0 saves only at the end
keep_checkpoints: 3              # null keeps all
sharded_checkpoints: false       # true: each is a folder, to which every rank writes its own part
save_in_background: true         # from a copy in the host's memory, if there is room for one
keep_best: 0                     # how many of the best checkpoints, by monitor, to keep in <run_dir>/best
log_every: 50
eval_every: 1000                 # validation loss and previews; 0 turns them off
allow_changes: []                # keys that may differ from the checkpoint being resumed
trust: []                        # modules of other projects that a checkpoint may import
compile: false                   # true, auto (on a GPU that can), reduce-overhead (CUDA graphs) or a backend
activation_checkpointing: false  # less memory, for a second forward pass
fp16_loss_scale: 65536           # where the dynamic scale of 16-mixed starts
tf32: true                       # on GPUs that have it
required: []                     # keys that an experiment cannot do without
published_batch_size: null       # experiments warn when the global batch is another
assumed:                         # by `plan`, for an experiment that lacks its data or base
  root: null                     # the data.root that stands for the published data
  data: null                     # its shapes
  base: null                     # model.* keys, in the place of model.pretrained
monitor: null                    # the metric for keep_best and sweepers; null: val/loss, or else train/loss
monitor_mode: auto               # min or max, for keep_best; auto: max for PSNR and F1, else min
stall_timeout: 600               # seconds without progress after which the job ends; 0 turns this off
requeue: true                    # under SLURM, after saving on a signal, and after a stall
fsdp:                            # with trainer.strategy=fsdp
  hybrid: true                   # shard within each node and replicate across nodes; false shards over all
  cpu_offload: false
schedule:                        # of the learning rate
  shape: constant                # or linear, cosine
  warmup_steps: 0
  total_steps: null              # null: trainer.max_steps, or if that is -1, trainer.max_time
  final_factor: 0.0
sample: {}                       # sampling options for previews and FID, and the defaults of `sample`
path_keys: []                    # a recipe's keys that take paths,
text_keys: []                    # text or null,
free_text_keys: []               # or any text, all as typed
prepared_marker: null            # the file by which a recipe's prepared sets are known
hydra:                           # either stands in for run_dir
  run: {dir: ""}
  sweep: {dir: ""}               # with -m
