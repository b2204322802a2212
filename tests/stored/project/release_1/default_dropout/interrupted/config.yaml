seed: 0
run_dir: /tmp/project/release_1/default_dropout/interrupted
init_from: null
ckpt_path: null
timeout_s: 600.0
tasks:
  colour:
    kind: classification
    train: data/colour.train.jsonl
    val: data/colour.val.jsonl
    test: null
    text: null
    label: null
    prob: null
    loss_weight: 1.0
    batch_size: null
    max_length: null
    metric: null
    labels: null
    class_weights:
      red: 3.0
    options: {}
    streaming: false
    shuffle_buffer: 10000
    rows: null
    format: null
    delimiter: null
    quoting: null
    encoding: null
    header: null
glue:
  dir: null
  hub: nyu-mll/glue
model:
  encoder: bert
  dropout: null
  gradient_checkpointing: false
  packed: true
  attention: grouped
  compile: null
mixing:
  policy: temperature
  temperature: 2.0
data:
  root: /tmp/project
  batch_size: 7
  micro_batch_size: null
  num_workers: auto
  max_length: null
  cache_dir: /tmp/project/cache
optim:
  lr: 0.001
  head_lr_factor: 30.0
  warmup: 0.1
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
  precision: 32-true
  max_steps: null
  max_epochs: 5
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
  select: best
early_stopping:
  patience: null
  min_delta: 0.0
loggers: {}
callbacks:
  probe:
    _target_: tests.support.plugins.Probe
