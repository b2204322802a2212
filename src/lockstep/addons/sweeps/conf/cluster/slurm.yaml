# @package _global_
# Submit each job to SLURM and wait: lockstep train -m seed=0,1,2 cluster=slurm hydra.launcher.partition=gpu
# It needs the extra `submitit`.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN # as if -m were given
  launcher:
    name: lockstep
    partition: null
    nodes: 1
    tasks_per_node: 1 # ranks on each node
    gres: gpu:${.tasks_per_node} # null on a cluster without GPUs
    cpus_per_task: 4
    timeout_min: 240
    signal_delay_s: 180 # before the time limit, the job saves and requeues itself
    max_num_timeout: 10 # at most this often
