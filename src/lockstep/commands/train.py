"""Train a mix of tasks, score it and save a model.

  lockstep train task=mixed trainer.devices=4
  lockstep train task=my/tasks.yaml model=bert_base tasks.intent.prob=0.7 run_dir=outputs/first
  lockstep train 'callbacks=[ema,lr_monitor]' logger=wandb
  lockstep train -m seed=0,1,2 cluster=slurm

Repeat a command with the same run_dir to continue it. The groups are task, model, mixing, strategy,
logger, callbacks, speed, experiment, hparams_search, cluster and debug. `--cfg job` prints every setting.
"""

from omegaconf import OmegaConf

from lockstep.addons.sweeps.job import TRAIN
from lockstep.addons.sweeps.sweeper import first_job, sweep
from lockstep.config.arguments import Arguments
from lockstep.config.checking import checked
from lockstep.config.composing import composed, tree_of
from lockstep.config.hydra_keys import is_sweep
from lockstep.distributed.launch import launch
from lockstep.settings import Settings


def run(arguments: Arguments) -> int:
    with composed(first_job(arguments)) as config:
        if arguments.show == "hydra":
            print(OmegaConf.to_yaml({"hydra": OmegaConf.masked_copy(config.hydra, ["launcher", "sweeper"])}))
            return 0
        if is_sweep(config, arguments):
            return sweep(config, arguments)
        tree = tree_of(config, arguments)
    return launch(TRAIN, checked(tree, arguments, Settings))
