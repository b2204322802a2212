# Override any key on the command line: lockstep train optim.lr=3e-5 tasks.intent.prob=0.7
# The keys are declared in src/lockstep/settings.py, and a test keeps this file in line with it.
defaults:
  - _self_
  - hydra: default
  - model: minilm
  - task: mixed
  - mixing: temperature
  - strategy: auto
  - logger: default
  - callbacks: null
  - speed: null
  - experiment: null
  - hparams_search: null
  - cluster: null
  - debug: null

seed: 0 # decides the order, the heads' first weights and the dropout masks
run_dir: null # null is a new folder under outputs/; give an earlier one to continue that run
init_from: null # a run, a model/ folder or a checkpoint whose weights to start from
ckpt_path: null # a checkpoint from elsewhere to continue; run_dir's own one wins
trust_code: false # let a saved model import code from its own folder
exact: null # N cuts each batch into N pieces, for the same bits on up to N ranks; true is 8
timeout_s: 600 # a step that takes longer ends the job

tasks: {} # each task's name and keys

glue: # where the GLUE tasks read from
  dir: null # a glue_data folder; null looks in data.root, its glue_data/ and its glue/, then reads the hub
  hub: nyu-mll/glue # the data set on the hub

model: # the encoder, and how it runs
  encoder: sentence-transformers/all-MiniLM-L6-v2 # a hub name or a folder
  dropout: hidden # the encoder's own, but none in attention or heads; null keeps those too; a number sets them all
  freeze: false # true trains only the heads; a number freezes the embeddings and that many lower layers
  gradient_checkpointing: false # recompute activations in the backward pass, to save memory
  packed: true # compute no padding, where the encoder's family allows it
  attention: grouped # or flash, on a GPU in 16 bits; auto suits the GPU
  compile: null # true compiles the layers; reduce-overhead adds CUDA graphs

data: # batches and loading
  root: . # the base of relative paths
  split_seed: 0 # picks the held-out rows, so that runs with other seeds share a validation set
  batch_size: 32 # examples per optimizer step, over all devices
  micro_batch_size: null # the most examples on one device at once
  micro_batch_tokens: 4096 # the most tokens on one device at once; null is no limit; auto suits the GPU
  num_workers: auto # loader processes per rank; auto is up to 4 for a GPU, and none for the CPU or your own Trainer
  max_length: null # the tokens at which an input is cut; null reads it whole, in windows of the encoder's limit
  cache_dir: null # where tokens are kept; null is $LOCKSTEP_CACHE, or else ~/.cache/lockstep

optim: # other keys go to the optimizer, as in optim._target_=torch.optim.SGD optim.momentum=0.9
  _target_: torch.optim.AdamW # a subclass of torch.optim.Optimizer
  lr: auto # the peak learning rate; auto suits the encoder's width and depth
  head_lr_factor: 30 # new layers and adapters get this many times the rate
  warmup: 0.1 # the share of the steps in which the rate rises to its peak
  schedule: linear # after the warm-up: linear, cosine, constant, or a function of your own
  weight_decay: 0.01 # for all weights but biases and norms
  betas: null # null is [0.9, 0.999] for Adam and AdamW, or the optimizer's own
  eps: null # null is 1e-7 for Adam and AdamW, or the optimizer's own
  fused: auto # use the optimizer's fused kernel; auto does on the CPU

strategy: # how several ranks work together
  name: auto # ddp, ddp_spawn or deepspeed
  stage: 2 # DeepSpeed's ZeRO stage

trainer: # devices, precision and the run's length
  accelerator: auto # a CUDA GPU if there is one; or cpu, gpu, mps
  devices: auto # per node; auto is the launcher's count, or every GPU, or one CPU process
  num_nodes: auto # auto is the launcher's count, or one
  precision: 32-true # or 64-true, bf16-mixed, 16-mixed; auto suits the GPU
  tf32: false # round the inputs of float32 matrix products on a GPU, which is faster
  max_steps: null # the run's length in optimizer steps; it wins over max_epochs
  max_epochs: auto # the run's length in epochs; auto is 5, or more for few rows
  val_check_interval: null # steps between validations, or a share of an epoch; null follows check_val_every_n_epoch
  check_val_every_n_epoch: auto # epochs between validations; auto is 1, or more for a large val set; null validates at the end only
  limit_train_batches: null # shortens an epoch to this many steps, or to this share
  limit_val_batches: null # global batches per set during training; the final scores use all
  gradient_clip_val: 0.1 # the gradient's largest norm; it is low, so that no task drowns the others
  log_every_n_steps: 10 # steps between logged losses
  enable_progress_bar: true # draw a bar, where the output is a terminal
  num_sanity_val_steps: 0 # validation batches to try before training
  enable_model_summary: false # print Lightning's table of layers
  deterministic: null # ask torch for deterministic kernels
  benchmark: null # let cuDNN choose its kernels by timing them
  detect_anomaly: false # name the operation that makes a gradient NaN, which is slow
  profiler: null # simple, advanced or pytorch

checkpoint: # what is saved, and when
  every_n_steps: 500 # one is also written on a signal, and at the end
  keep: 1 # above 1, that many are also kept under their steps' names
  select: auto # the weights for model/: best, last, or auto, which is last unless best wins by more than noise

early_stopping: # ends a run that no longer improves
  patience: null # stop after this many validations without a gain
  min_delta: 0.0 # the least rise of val/score that counts as a gain

features: {} # name: {_target_: a lockstep.Feature, ...}
loggers: {} # name: {_target_: a Lightning logger, ...}
callbacks: {} # name: {_target_: a Lightning callback, ...}
