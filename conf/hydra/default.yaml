# Hydra's own settings: https://hydra.cc/docs/configure_hydra/intro/
defaults:
  - override job_logging: none # Lockstep writes train.log
  - _self_

job:
  name: train
run:
  dir: . # a run makes its own folder, run_dir, once its input has been checked
sweep:
  dir: ${sweep_dir:} # run_dir, or outputs/sweep-<hash of the arguments>
  subdir: ${hydra.job.num}
output_subdir: null # the settings go to config.yaml in the run's folder

callbacks:
  sweep:
    _target_: lockstep.commands.train.sweep_callback
    mode: ${hydra.mode}

hydra_logging: # show the messages of Hydra and its plugins, and leave those of other libraries as they are
  root: { level: WARNING, handlers: [] }
  loggers:
    hydra: { level: INFO, handlers: [console] }
    hydra_plugins: { level: INFO, handlers: [console] }

help:
  header: |
    Train a mix of tasks, score it and save a model. Repeat a command with the same run_dir to continue it.

      lockstep train task=mixed trainer.devices=4
      lockstep train task=my/tasks.yaml model=bert_base tasks.intent.prob=0.7 run_dir=outputs/first
      lockstep train 'callbacks=[ema,lr_monitor]' logger=wandb
      lockstep train -m seed=0,1,2
