import re

PAIR_AND_PLACES = ("pair", "places")


def doctor(lockstep, *overrides, ok=True):
    return lockstep.run("doctor", *lockstep.defaults, lockstep.tasks(*PAIR_AND_PLACES), *overrides, ok=ok).output


def test_a_sound_set_up_passes_and_leaves_the_cache_filled(lockstep, tmp_path):
    output = doctor(lockstep, "trainer.devices=2", f"data.cache_dir={tmp_path}")
    assert "No faults" in output and re.search(r"ok +weights", output)
    assert re.search(r"speed-up of \d.*limited by", output)
    filled = set(tmp_path.glob("*.arrow"))
    lockstep.job(lockstep.tasks(*PAIR_AND_PLACES), f"data.cache_dir={tmp_path}")
    assert filled and filled == set(tmp_path.glob("*.arrow"))


def test_a_loss_that_is_a_mean_per_rank_is_a_fault(lockstep):
    for devices in (1, 2):
        output = doctor(
            lockstep, f"trainer.devices={devices}", "tasks.pair.kind=tests.support.plugins.MeanLoss", ok=False
        )
        assert re.search(r"FAULT +weights", output) and re.search(
            r"FAULT +losses +train/pair/loss.*must be a sum", output
        )


def test_the_runs_own_precision_is_tried_in_validation_too(lockstep):
    assert re.search(r"ok +settings +bf16-mixed, packed", doctor(lockstep, "trainer.precision=bf16-mixed"))
    kind = "tasks.pair.kind=tests.support.plugins.WrongInHalfValidation"
    output = doctor(lockstep, "trainer.precision=bf16-mixed", kind, ok=False)
    assert re.search(r"FAULT +settings +with bf16-mixed.*val/pair/loss", output) and re.search(r"ok +weights", output)


def test_validating_on_training_rows_is_a_fault_and_truncation_a_warning(lockstep):
    output = doctor(
        lockstep, f"tasks.pair.val={lockstep.home / 'pair.train.jsonl'}", "tasks.pair.max_length=8", ok=False
    )
    assert re.search(r"FAULT +pair: val overlap +17 of 17", output) and re.search(r"warning +pair: truncation", output)
