"""A command on a saved model refuses the settings that would have no effect on it."""

import pkgutil
import re

import pytest

from lockstep import registry
from lockstep.addons.saved_runs.saved import saved_settings
from lockstep.config.arguments import parse
from lockstep.errors import InputError
from tests.support.needs import with_addon

RUNNING = "trainer.devices=2 trainer.accelerator=cpu trainer.precision=64 model.packed=false"
LAUNCHING = "strategy=ddp_spawn trainer.num_nodes=1"
BATCHING = "speed=gpu model.attention=grouped data.batch_size=3 data.micro_batch_size=2 data.micro_batch_tokens=99"
LOOPING = "exact=2 timeout_s=5 data.num_workers=0 data.root=a tasks.pair.batch_size=2 tasks.pair.delimiter=;"
READING = "seed=1 data.cache_dir=a tasks.pair.val=a.csv"
WORDS = " ".join([RUNNING, LAUNCHING, BATCHING, LOOPING, READING, "trainer.enable_progress_bar=false"]).split()
NEVER = "optim.lr=1 optim={lr:1} trainer.max_steps=1 data.max_length=9 model.dropout=0 strategy.stage=1 model=tiny"
NEVER += " task=ner mixing=uniform callbacks=ema logger=wandb experiment=mrpc debug=fast checkpoint.keep=2 glue.dir=a"
USED = {
    "evaluate": f"{RUNNING} {LAUNCHING} {BATCHING} {LOOPING} {READING}",
    "predict input=a.csv": f"{RUNNING} {LAUNCHING} {BATCHING} {LOOPING} trainer.enable_progress_bar=false",
    "predict text=a": f"{RUNNING} {LAUNCHING}",
    "serve port=0": f"{RUNNING} {BATCHING}",
    "export output=a": "",
    "export output=a format=onnx quantize=true": (
        f"{READING} data.root=a data.batch_size=3 tasks.pair.batch_size=2 tasks.pair.delimiter=;"
    ),
}


@pytest.fixture(scope="module")
def settings(lockstep):
    run = lockstep.train(lockstep.tasks("pair", "colour"), "trainer.max_steps=1")

    def compose(line):
        command, *words = line.split()
        schema = pkgutil.resolve_name(f"{registry.entries('commands')[command]}:{command.title()}Settings")
        return saved_settings(parse([f"run_dir={run.dir}", *words], command, ""), schema)

    return compose


@pytest.mark.parametrize("line", [with_addon(line.split()[0], line) for line in USED])
def test_a_command_takes_only_the_settings_that_it_uses(settings, line):
    assert list(settings(f"{line} {USED[line]} trust_code=true ~tasks.colour").tasks) == ["pair"]
    for word in ["optim.lr=1", *(word for word in WORDS if word not in USED[line].split())]:
        with pytest.raises(InputError, match=f"^{re.escape(word.partition('=')[0])} has no effect"):
            settings(f"{line} {word}")


@pytest.mark.addon("evaluate")
@pytest.mark.parametrize("word", NEVER.split())
def test_a_setting_of_training_is_refused_by_name(settings, word):
    with pytest.raises(InputError, match=rf"^{word.partition('=')[0]}\S* has no effect on this `evaluate` command"):
        settings(f"evaluate {word}")


@pytest.mark.addon("evaluate")
def test_a_misspelt_setting_still_gets_a_suggestion(settings):
    with pytest.raises(InputError, match="Did you mean 'devices'"):
        settings("evaluate trainer.device=2")
