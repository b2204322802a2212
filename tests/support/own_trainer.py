"""A user's script: the two Lightning classes under a stock `Trainer` with stock `ddp`.

python -m tests.support.own_trainer HOME OUTPUT DEVICES
"""

import json
import sys
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

import lockstep

STEPS = 20


def data_of(home, *names, **options):
    tasks = json.loads((home / "all.yaml").read_text().partition("\n")[2])["tasks"]
    chosen = {name: tasks[name] for name in names or tasks}
    return lockstep.MultiTaskDataModule(chosen, home / "bert", batch_size=7, cache_dir=home / "cache", **options)


def trainer_of(folder, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    stock = {"accelerator": "cpu", "precision": "64-true", "gradient_clip_val": 0.1, "default_root_dir": folder}
    return Trainer(**quiet | stock | options)


class WithOwnTerm(lockstep.MultiTaskModule):
    """Adds a term to the loss. It differs between the ranks, and its mean is 0."""

    def training_step(self, batch, batch_idx):
        output, weight = super().training_step(batch, batch_idx), self.network.encoder.model.embeddings.LayerNorm.weight
        return output | {"loss": output["loss"] + (2 * self.global_rank + 1 - self.trainer.world_size) * weight.sum()}


def main(home, output, devices):
    data = data_of(home, micro_batch_size=2)
    model = WithOwnTerm(data, lr=1e-3)
    wrapped = []
    watch = LambdaCallback(on_train_start=lambda trainer, module: wrapped.append(trainer.model is not module))
    trainer = trainer_of(output, strategy="ddp", devices=devices, max_steps=STEPS, callbacks=[watch])
    trainer.fit(model, datamodule=data)
    assert wrapped == [False], "`lightning_internals.leave_out_ddp` has had no effect"
    model.save(output / "model")
    (scores,) = trainer.validate(model, datamodule=data, verbose=False)
    predictions = [result for batch in trainer.predict(model, datamodule=data) for result in batch]
    (output / f"rank{trainer.global_rank}.json").write_text(json.dumps([scores, predictions]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
