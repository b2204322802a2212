seed: 0
run_dir: /tmp/project/release_3/update/interrupted
init_from: /tmp/project/release_3/all_kinds/finished
keep_tasks: true
teacher: null
ckpt_path: null
folds: null
fold: null
trust_code: false
exact: null
timeout_s: 600.0
tasks:
  hue:
    kind: classification
    train: data/new_hues.jsonl
    val: 0.25
    test: null
    out_of_scope: null
    text: null
    label: null
    group: null
    split_by: null
    slices: null
    weight: null
    queries: null
    corpus: null
    joins: null
    prob: null
    loss_weight: 1.0
    batch_size: null
    max_length: null
    truncate: null
    metric: null
    labels: null
    skip_labels: null
    separator: null
    class_weights: null
    label_smoothing: 0.0
    head: null
    teacher: null
    teacher_weight: 0.5
    teacher_temperature: 2.0
    unlabelled: null
    options: {}
    accept_doubts: false
    release: null
    streaming: false
    shuffle_buffer: 10000
    rows: null
    format: null
    delimiter: null
    quoting: null
    encoding: null
    header: null
protection:
  weight: 1.0
  rehearse: true
glue:
  dir: null
  hub: nyu-mll/glue
model:
  encoder: bert
  dropout: hidden
  freeze: false
  lora:
    rank: null
    alpha: 8.0
  gradient_checkpointing: false
  packed: true
  kernels: torch
  attention: grouped
  compile: null
mixing:
  policy: temperature
  temperature: 2.0
data:
  root: /tmp/project
  split_seed: 0
  batch_size: 7
  micro_batch_size: null
  micro_batch_tokens: 4096
  num_workers: auto
  max_length: null
  cache_dir: /tmp/project/cache
optim:
  _target_: torch.optim.AdamW
  lr: auto
  head_lr_factor: 30.0
  warmup: 0.1
  schedule: linear
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-07
  fused: auto
strategy:
  name: auto
  stage: 2
trainer:
  accelerator: cpu
  devices: auto
  num_nodes: auto
  precision: 64-true
  tf32: false
  max_steps: 8
  max_epochs: auto
  val_check_interval: null
  check_val_every_n_epoch: null
  limit_train_batches: null
  limit_val_batches: null
  gradient_clip_val: 0.1
  log_every_n_steps: 10
  enable_progress_bar: true
  num_sanity_val_steps: 0
  enable_model_summary: false
  deterministic: null
  benchmark: null
  detect_anomaly: false
  profiler: null
checkpoint:
  every_n_steps: 500
  keep: 1
  select: last
early_stopping:
  patience: null
  min_delta: 0.0
features: {}
loggers: {}
callbacks:
  probe:
    _target_: tests.support.plugins.Probe
