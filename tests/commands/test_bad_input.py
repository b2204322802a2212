"""Bad input gets one short message that names the place, before anything is written."""

import pytest

from lockstep.errors import InputError

GOOD = "text,label\nred cat,a\nblue dog,b\n"


def own_file(path, *more):
    return ["task=[]", "tasks.own.kind=classification", f"tasks.own.train={path}", *more]


FILES = {
    "missing file": (None, [], r"tasks.own.train: .*own.csv does not exist"),
    "missing column": (GOOD, ["tasks.own.label=lable"], r"own.csv.*'lable'.*'label'"),
    "empty file": ("", [], r"own.csv.*(empty|no rows)"),
    "ragged row": (GOOD + "old,a,extra\n", [], r"own.csv, line 4"),
    "text for a number": ("text,label\nred,1\nblue,many\n", ["tasks.own.kind=regression"], r"own.csv, line 3.*'many'"),
    "no labels at all": ("text,label\nred,\nblue,\n", [], r"own.csv has no labelled rows"),
    "one label": ("text,label\nred,a\nblue,a\n", [], r"tasks.own.label: the only label"),
    "unlisted label": (GOOD, ["tasks.own.labels=[a,c]"], r"own.csv, line 3: the label 'b' is not in tasks.own.labels"),
    "too many labels": ("text,label\n" + "".join(f"red,{i}\n" for i in range(5002)), [], r"line 5002: more than 5,000"),
}
SETTINGS = {
    "tasks.pair.prob=-0.5": r"tasks.pair.prob is -0.5; it should be greater than or equal to 0",
    "tasks.pair.prob=0.7 tasks.colour.prob=0.7": r"1.4 in all is over 1",
    "task=mixd": r"task=mixd is unknown. Did you mean 'mixed'",
    "task=none/such.yaml": r"such.yaml does not exist",
    "task=[mixed,ner]": r"'ner' is defined twice",
    "++tasks.piar.prob=0.5": r"no task 'piar'. Did you mean 'pair'",
    "tasks.pair.lable=x": r"tasks.pair.lable is not a setting. Did you mean 'label'",
    "tasks.pair.kind=clasification": r"tasks.pair.kind: .*Did you mean 'classification'",
    "tasks.pair.kind=no.such.Kind": r"cannot import",
    "tasks.pair.metric=pearson": r"tasks.pair.metric: 'pearson' is unknown",
    "tasks.pair.val=1.5": r"tasks.pair.val is 1.5",
    "tasks.pair.class_weights=[1,2,3]": r"3 weights for 2 labels",
    "tasks.cloze.options.mask_shar=0.2": r"Did you mean 'mask_share'",
    "trainer.device=2": r"trainer.device is not a setting. Did you mean 'devices'",
    "sede=1": r"Did you mean 'seed'",
    "optim=fast": r"optim is 'fast'",
    "trainer=ddp": r"trainer is 'ddp'",
    "data.batch_size=0": r"data.batch_size is 0",
    "data.max_length=49": r"data.max_length is 49, and .* at most 48",
    "data.max_length=3": r"leaves no room",
    "model.encoder=/no/such/encoder": r"model.encoder: cannot load '/no/such/encoder'",
    "model=bert-base-cased": r"use model.encoder=",
    "mixing.temperature=0": r"temperature must be above 0",
    "mixing=uniform mixing.temperature=2": r"mixing.temperature=2",
    "trainer.accumulate_grad_batches=2": r"data.micro_batch_size",
    "trainer.use_distributed_sampler=true": r"would split it again",
    "trainer.val_check_interval=00:00:10:00": r"trainer.val_check_interval",
    "strategy=ddp trainer.strategy=ddp_spawn": r"differ",
    "strategy.stage=1 trainer.strategy=deepspeed_stage_3": r"differ",
    "seed=1,2": r"add --multirun",
    "seed": r"Write key=value",
    "init_from=/no/run": r"init_from: /no/run holds no saved model",
}


@pytest.mark.parametrize("case", FILES)
def test_a_bad_file_is_named(lockstep, tmp_path, case):
    content, overrides, message = FILES[case]
    if content is not None:
        (tmp_path / "own.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        lockstep.job(*own_file(tmp_path / "own.csv", *overrides))


@pytest.mark.parametrize("overrides", SETTINGS)
def test_a_bad_setting_is_named(lockstep, overrides):
    with pytest.raises(InputError, match=SETTINGS[overrides]) as caught:
        lockstep.job(*overrides.split())
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400


def test_a_label_that_only_validation_has_is_named_with_its_line(lockstep, tmp_path, caplog):
    (tmp_path / "train.csv").write_text(GOOD)
    (tmp_path / "val.csv").write_text(GOOD + "green,c\n")
    lockstep.job(*own_file(tmp_path / "train.csv", f"tasks.own.val={tmp_path / 'val.csv'}"))
    assert "val.csv, line 4" in caplog.text and "'c'" in caplog.text


@pytest.mark.parametrize("override", ["tasks.pair.train=missing.csv", "model.encoder=/no/encoder", "optim.lrr=1"])
def test_three_ranks_print_one_line_and_write_nothing(lockstep, override):
    run = lockstep.train("trainer.devices=3", override, ok=False)
    assert run.output.startswith("Error: ") and len(run.output.splitlines()) == 1
    assert not run.dir.exists()


def test_ranks_of_an_outside_launcher_leave_the_message_to_rank_zero(lockstep):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m"]
    assert lockstep.train("optim.lrr=1", launcher=torchrun, ok=False).output.count("is not a setting") == 1


def test_a_folder_with_other_work_in_it_is_not_overwritten(lockstep, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "would be overwritten" in lockstep.train(run_dir=tmp_path, ok=False).output
    assert (tmp_path / "config.yaml").read_text() == "mine"
