"""Train a mix of tasks, score it and save a model.

    python -m src.train task=mixed trainer.devices=4
    python -m src.train -m seed=0,1,2 optim.lr=1e-4,3e-5

`lockstep train` runs this file too. The data module, the model and the Trainer are built in `lockstep/training.py`.
"""

import hydra
from omegaconf import DictConfig

from lockstep.commands.cli import run_and_exit
from lockstep.commands.train import job_settings, launch_job, run_hydra, short_errors, sweep_score
from lockstep.config.resolvers import CONF


@hydra.main(version_base="1.3", config_path=str(CONF), config_name="train")
@short_errors
def main(config: DictConfig) -> float | None:
    """One run, or one job of a sweep."""
    settings = job_settings(config)  # typed and checked, so a misspelt key stops here
    launch_job("lockstep.training:train", settings)  # on every rank: build, `trainer.fit`, score and save
    return sweep_score(settings)  # what a sweeper such as Optuna maximises


if __name__ == "__main__":
    run_and_exit(lambda words: run_hydra(main, words))
