# Override any key on the command line: python -m src.train optim.lr=3e-5 tasks.intent.prob=0.7
defaults:
  - _self_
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

seed: 0
run_dir: null # a new folder under outputs/; give an earlier one to continue that run
init_from: null # a run or a model/ folder whose weights to start from
keep_tasks: false # the other tasks of init_from stay in the new model, and are protected
teacher: null # a run or a model/ folder to distil from
ckpt_path: null # a checkpoint from elsewhere to continue; run_dir's own one wins
trust_code: false # let a saved model import code from its own folder
exact: null # N cuts each batch into N pieces, for the same bits on up to N ranks; true is 8
timeout_s: 600 # a step that takes longer ends the job

tasks: {}

protection: # of the tasks that keep_tasks keeps
  weight: 1.0 # how firmly they are held to the earlier model's logits; 0 is not at all
  rehearse: true # they also get steps on their own training data, if it can still be found

glue: # where the GLUE tasks read from
  dir: null # a glue_data folder; null looks in data.root, its glue_data/ and its glue/, then reads the hub
  hub: nyu-mll/glue

model:
  encoder: ??? # a hub name or a folder
  dropout: hidden # the encoder's own, but none in attention or heads; null keeps those too; a number sets them all
  freeze: false # true trains only the heads; a number freezes the embeddings and that many lower layers
  lora:
    rank: null # train adapters of this rank, and not the encoder's weights; needs the lora extra
    alpha: 8.0 # an adapter's output is multiplied by alpha / rank
  gradient_checkpointing: false
  packed: true # no padding, where the encoder's family allows it
  attention: grouped # or flash, on a GPU in 16 bits
  compile: false # true, or reduce-overhead for CUDA graphs

data:
  root: . # base of relative paths
  batch_size: 32 # examples per optimizer step, over all devices
  micro_batch_size: null # most examples on one device at once
  micro_batch_tokens: 4096 # most tokens on one device at once; null is no limit
  num_workers: auto # per rank
  max_length: null # tokens per input; null is 128, or the encoder's limit if that is lower
  cache_dir: ${oc.env:LOCKSTEP_CACHE,${oc.env:XDG_CACHE_HOME,'~/.cache'}/lockstep}

optim: # keys that are not listed here go to the optimizer, as in optim._target_=torch.optim.SGD optim.momentum=0.9
  _target_: torch.optim.AdamW
  lr: 1e-4 # the peak
  head_lr_factor: 30 # times higher for newly initialised layers and adapters
  warmup: 0.1 # share of the steps
  schedule: linear # after the warm-up: linear, cosine, constant, or the import path of a function
  weight_decay: 0.01
  betas: null # [0.9, 0.999] for Adam and AdamW; the optimizer's own default otherwise
  eps: null # 1e-7 for Adam and AdamW; the optimizer's own default otherwise
  fused: auto # on for the CPU; true turns it on for a GPU too

strategy:
  name: ???
  stage: 2 # DeepSpeed's ZeRO stage

trainer:
  accelerator: auto # a CUDA GPU if there is one; or cpu, gpu, mps
  devices: auto # per node: the launcher's count, or every GPU, or one CPU process
  num_nodes: auto
  precision: 32-true # 64-true, bf16-mixed, 16-mixed
  tf32: false # true rounds float32 matrix products to 10 bits on a GPU, which is faster
  max_steps: null # wins over max_epochs
  max_epochs: 5
  val_check_interval: null # steps, or a share of an epoch; null follows the next key
  check_val_every_n_epoch: 1 # null validates at the end only
  limit_train_batches: null # shortens an epoch to this many steps, or to this share
  limit_val_batches: null # global batches per set during training; the final scores use all
  gradient_clip_val: 0.1 # low, so that tasks with large gradients do not drown the others
  log_every_n_steps: 10
  enable_progress_bar: true

checkpoint:
  every_n_steps: 500 # and on a signal, and at the end
  keep: 1
  select: best # or last: which weights become model/

early_stopping:
  patience: null # validations without a gain
  min_delta: 0.0

loggers: {} # name: {_target_: a Lightning logger, ...}
callbacks: {} # name: {_target_: a Lightning callback, ...}
