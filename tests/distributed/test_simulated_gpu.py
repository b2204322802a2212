"""The CUDA branches, on a simulated device, with no network. Mixing devices fails, and so does a wait in a step."""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from lockstep import registry
from lockstep.distributed.ports import reserved_port
from lockstep.storage.checkpoints import LAST, load_checkpoint
from tests.support import corpus, encoders, search
from tests.support.commands import gap
from tests.support.needs import with_addon
from tests.support.plugins import PROBE
from tests.support.simulated_cuda.launching import build_guard, finish, start

pytestmark = pytest.mark.simulated_gpu

RUN = ("mixing=round_robin", "trainer.max_steps=8", "checkpoint.select=last", "data.num_workers=0")
RUN += ("trainer.log_every_n_steps=100", "optim.head_lr_factor=2", "trainer.limit_val_batches=1")
GPU, NO_WAITS = "trainer.accelerator=gpu", "callbacks.waits._target_=tests.support.simulated_cuda.device.NoWaits"
FLOAT64, OLD = "trainer.precision=64-true", "$SIMULATE_OLD_GPU=1"
FLASH = ("speed=gpu", *["model.kernels=torch"] * ("kernels" in registry.addons()))  # its own tests try fused ones
UPDATE = ("keep_tasks=true", "protection.rehearse=false", "model.lora.rank=2")
ADDONS_OF = {"spans": {"relations"}, "search": {"search"}, "update": {"distil", "lora", "update"}}
ADDONS_OF |= {"predict": {"predict"}, "full_predict": {"predict"}, "doctor": {"doctor"}}


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    return build_guard(tmp_path_factory.mktemp("guard"))


@pytest.fixture(scope="module")
def runs(lockstep, guard, tmp_path_factory):
    """One launch runs them all. Each trains every kind, unless it names its tasks."""
    folder, pair = tmp_path_factory.mktemp("simulated"), lockstep.tasks("pair", "places")
    one, modern = (GPU, "trainer.devices=1"), encoders.build("modernbert", folder / "encoder")
    rows = [{"text": "see new oslo" + " a dog" * number, "label": [[4, 12, "A"], [8, 12, "B"]]} for number in range(30)]
    link = {"head": {"start": 0, "end": 3}, "tail": {"start": 8, "end": 12}, "label": "sees"}
    rows = [row | {"label": [[0, 3, "B"], *row["label"]], "relations": [link]} for row in rows]
    spans = {"kind": "spans", "train": str(corpus.write_rows(folder / "spans.jsonl", rows)), "val": 0.2}
    linked = {"marks": spans, "links": {"kind": "relations", "joins": "marks"}}
    texts = [{"text": "a dog" + " red" * (number % 40), "label": "ab"[number % 2]} for number in range(60)]
    texts = {"kind": "classification", "train": str(corpus.write_rows(folder / "long.jsonl", texts))}
    long = corpus.write_tasks(folder / "long.yaml", {"long": texts})
    trainings = {
        "spans": [f"task={corpus.write_tasks(folder / 'spans.yaml', linked)}", NO_WAITS, "exact=2"],
        "float64": [FLOAT64],
        "float32": [NO_WAITS, "data.micro_batch_size=4"],
        "bf16": [NO_WAITS, "trainer.precision=bf16-mixed"],
        "fp16": ["trainer.precision=16-mixed"],
        "fast": [NO_WAITS, *FLASH],
        "old": [pair, *FLASH, OLD],
        "old_flash": [pair, *FLASH, OLD, "model.attention=flash", "trainer.max_steps=1"],
        "begun_on_old": [pair, *FLASH, OLD, PROBE, "$PROBE=SIGTERM 3 0"],
        "moved_to_new": [pair, *FLASH, PROBE],
        "full": [pair, "$SIMULATE_MEMORY=50"],
        "long": [f"task={long}", "data.batch_size=60", "trainer.max_steps=1", "model.gradient_checkpointing=true"],
        "modern": [pair, NO_WAITS, *FLASH, f"model.encoder={modern}"],
        "waiting": [pair, NO_WAITS, "tasks.pair.kind=tests.support.plugins.Waiting"],
        "mixing": [pair, "tasks.pair.kind=tests.support.plugins.OnTheHost"],
        "exact": [pair, NO_WAITS, "exact=2"],
        "search": [NO_WAITS, search.write(lockstep.home), "data.micro_batch_tokens=60"],
        "update": [pair, NO_WAITS, f"init_from={folder / 'float32'}", f"teacher={folder / 'float32'}", *UPDATE],
        "stopped": [FLOAT64, PROBE, "$PROBE=SIGTERM 3 0"],
        "resumed": [FLOAT64, PROBE],
    }
    places = {
        name: folder / {"resumed": "stopped", "moved_to_new": "begun_on_old"}.get(name, name) for name in trainings
    }
    commands = {
        name: ["train", *lockstep.defaults, *RUN, *one, *words, f"run_dir={places[name]}"]
        for name, words in trainings.items()
    }
    asked = [f"run_dir={places['float64']}", f"input={lockstep.home / 'colour.val.jsonl'}"]
    commands["predict"] = ["predict", *asked, *one, "data.num_workers=0", f"output={folder / 'predicted.jsonl'}"]
    commands["doctor"] = ["doctor", *lockstep.defaults, *RUN, *one, pair, *FLASH, OLD, "model.attention=flash"]
    commands["full_predict"] = ["predict", *asked, *one, "data.num_workers=0", "speed=gpu", "$SIMULATE_MEMORY=30"]
    commands = {name: words for name, words in commands.items() if ADDONS_OF.get(name, set()) <= set(registry.addons())}
    results = finish(start(guard, list(commands.values()), **lockstep.environment))
    found = {
        name: SimpleNamespace(**result, dir=places.get(name)) for name, result in zip(commands, results, strict=True)
    }
    return SimpleNamespace(**found, folder=folder, asked=asked)


def weights(run):
    assert run.code == 0, run.output[-3000:]
    assert "on 1 GPU" in run.output or "on 2 GPUs" in run.output
    return load_file(run.dir / "model" / "model.safetensors")


def val_losses(run):
    assert run.code == 0, run.output[-3000:]
    return {name: each["loss"] for name, each in json.loads((run.dir / "metrics.json").read_text())["val"].items()}


@pytest.fixture(scope="module")
def on_cpu(lockstep):
    return lockstep.train(*RUN, FLOAT64)


@pytest.mark.addon("relations")
def test_spans_and_relations_train_without_a_wait_or_an_operator_that_exact_refuses(runs):
    assert val_losses(runs.spans)["marks"] > 0 and val_losses(runs.spans)["links"] > 0 and runs.spans.operators
    assert not [name for name in runs.spans.operators if "cumsum" in name]


def test_every_kind_trains_and_resumes_to_the_cpus_weights_with_dropout_on(runs, on_cpu):
    assert runs.stopped.code == 143 and "Resuming after step 4" in runs.resumed.output
    assert gap(weights(runs.float64), on_cpu.weights) < 1e-9 and gap(weights(runs.resumed), on_cpu.weights) < 1e-9


@pytest.mark.parametrize(("name", "rounding"), [("float32", 1e-4), ("bf16", 2e-2), ("fp16", 2e-2), ("fast", 5e-2)])
def test_each_precision_gives_the_cpus_losses(runs, on_cpu, name, rounding):
    assert val_losses(getattr(runs, name)) == pytest.approx(val_losses(on_cpu), abs=rounding)


@pytest.mark.lora
@pytest.mark.addon("distil", "lora", "search", "update")
def test_search_tasks_and_an_update_give_the_cpus_losses(lockstep, runs):
    earlier = (lockstep.tasks("pair", "places"), f"init_from={runs.float32.dir}", f"teacher={runs.float32.dir}")
    for run, options in ((runs.search, [search.write(lockstep.home)]), (runs.update, [*earlier, *UPDATE])):
        assert val_losses(run) == pytest.approx(val_losses(lockstep.train(*RUN, *options)), abs=1e-4)


def test_a_wait_in_a_step_and_mixed_devices_are_caught(runs):
    assert runs.waiting.code == 1 and "waits for the device" in runs.waiting.output
    assert runs.mixing.code == 1 and "on the same device" in runs.mixing.output


def test_the_optimizer_and_the_losses_use_the_kernels_that_suit_a_gpu(runs):
    assert "_foreach_addcdiv_" in runs.float32.operators and "_fused_adamw_" in runs.fast.operators
    assert "nll_loss2d_forward" not in runs.float32.operators  # it has no deterministic kernel


def test_flash_attention_runs_and_falls_back_to_the_grouped_kernel(runs):
    for run in (runs.fast, runs.modern):
        assert run.code == 0 and "_flash_attention_backward" in run.operators and "failed" not in run.output
    assert runs.old_flash.code == 0 and "The encoder runs packed, with grouped attention" in runs.old_flash.output


def test_speed_gpu_suits_the_card_and_a_run_without_it_is_told(runs):
    assert "trainer.precision=bf16-mixed, model.attention=flash, data.micro_batch_tokens=32768" in runs.fast.output
    assert "trainer.precision=16-mixed, model.attention=grouped" in runs.old.output and "failed" not in runs.old.output
    assert "precision: 16-mixed" in (runs.old.dir / "config.yaml").read_text()
    assert runs.float32.output.count("Add speed=gpu") == 1 and "Add speed=gpu" not in runs.fast.output


def test_a_run_that_moves_to_a_newer_card_keeps_its_precision_and_its_loss_scale(runs):
    assert runs.begun_on_old.code == 143 and "Resuming after step 4" in runs.moved_to_new.output
    assert 'began with trainer.precision="16-mixed"' in runs.moved_to_new.output
    assert "runs with model.attention=flash" in runs.moved_to_new.output
    assert val_losses(runs.moved_to_new) == pytest.approx(val_losses(runs.old), abs=5e-3)
    scalers = [load_checkpoint(run.dir / LAST)["MixedPrecision"] for run in (runs.moved_to_new, runs.old)]
    assert scalers[0] == scalers[1]


@pytest.mark.parametrize(("name", "budget"), [("full", 4096), with_addon("predict", "full_predict", 32768)])
def test_running_out_of_memory_names_the_key_and_a_value_that_is_below_the_batch(runs, name, budget):
    run = getattr(runs, name)
    remedy = r"Error: The GPU ran out of memory on (\d+) tokens at once. "
    remedy += rf"data.micro_batch_tokens is {budget}: lower it to (\d+)"
    tokens, lower = map(int, re.search(remedy, run.output).groups())
    assert run.code == 1 and "Traceback" not in run.output and tokens / 4 < lower <= tokens / 2


def test_a_pass_of_1025_to_3072_tokens_avoids_the_race_in_the_embeddings_gradient(runs):
    """The simulated device refuses those sizes."""
    assert runs.long.code == 0, runs.long.output[-3000:]
    assert 1024 < json.loads((runs.long.dir / "audit.json").read_text())["ranks"][0]["tokens"] <= 3072


@pytest.mark.addon("doctor")
def test_doctor_names_the_fallback(runs):
    assert re.search(r"warning +fallback .*Ampere", runs.doctor.output), runs.doctor.output
    assert re.search(r"ok +settings +16-mixed, packed, with grouped", runs.doctor.output)


@pytest.mark.addon("predict")
def test_prediction_gives_the_cpus_answers(lockstep, runs):
    lockstep.run("predict", *runs.asked, f"output={runs.folder / 'cpu.jsonl'}")
    files = [(runs.folder / name).read_text().splitlines() for name in ("predicted.jsonl", "cpu.jsonl")]
    found, wanted = ([json.loads(line)["tasks"]["colour"] for line in lines] for lines in files)
    assert runs.predict.operators and found == [pytest.approx(each) for each in wanted]


def test_two_ranks_give_the_same_weights(lockstep, guard, runs, on_cpu, tmp_path):
    trainings = {"float64": [FLOAT64], "exact": [lockstep.tasks("pair", "places"), "exact=2"]}
    trainings["batch"] = [lockstep.tasks("pair"), "tasks.pair.kind=tests.support.plugins.AgainstTheMean", NO_WAITS]
    trainings["fp16"] = [lockstep.tasks("pair", "places"), *FLASH, OLD, "data.micro_batch_size=2"]
    trainings["bf16"] = [lockstep.tasks("pair", "places"), *FLASH, NO_WAITS]
    with ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in trainings]
        commands = [
            ["train", *lockstep.defaults, *RUN, GPU, *words, f"run_dir={tmp_path / name}", f"$MASTER_PORT={port}"]
            for (name, words), port in zip(trainings.items(), ports, strict=True)
        ]
        job = lockstep.environment | {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
        ranks = [start(guard, commands, **job, RANK=rank, LOCAL_RANK=rank) for rank in (0, 1)]
        (float64, exact, batch, fp16, bf16), _ = map(finish, ranks)
    assert batch["code"] == 0, batch["output"][-3000:]  # a loss over the whole batch keeps the logits on the GPUs
    assert re.search(r"Each GPU gets about \d+ tokens a step.* Raise data.batch_size from 7 to \d+", float64["output"])
    assert "on 2 GPUs" in float64["output"] and "on 2 GPUs" in exact["output"]
    assert gap(weights(SimpleNamespace(**float64, dir=tmp_path / "float64")), on_cpu.weights) < 1e-9
    assert gap(weights(SimpleNamespace(**exact, dir=tmp_path / "exact")), weights(runs.exact)) == 0
    for name, result in (("fp16", fp16), ("bf16", bf16)):
        assert val_losses(SimpleNamespace(**result, dir=tmp_path / name)) == pytest.approx(
            val_losses(runs.old), abs=2e-2
        )
