# @package _global_
# Run all jobs at once on this machine, to try a sweep before it goes to SLURM. It needs the extra `submitit`.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN # as if -m were given
  launcher:
    tasks_per_node: 1 # ranks of each job
    gpus_per_node: 0 # the jobs share this many GPUs
    timeout_min: 240
