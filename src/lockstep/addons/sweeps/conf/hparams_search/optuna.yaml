# @package _global_
# Search for the settings with the best val/score: lockstep train hparams_search=optuna experiment=mrpc
# It needs the extra `optuna`.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN # as if -m were given
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1 # trials that are chosen together; on a cluster they run at once
    sampler:
      seed: 0
      n_startup_trials: 8 # random trials, before the scores guide the search
    params:
      optim.lr: tag(log, interval(1e-5, 1e-3))
      optim.warmup: choice(0.0, 0.1)
      data.batch_size: choice(16, 32, 64)
