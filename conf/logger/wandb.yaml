# @package _global_
loggers:
  wandb:
    _target_: lightning.pytorch.loggers.WandbLogger
    project: lockstep
    offline: false
