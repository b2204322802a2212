"""Temperatures and thresholds against SciPy and scikit-learn, and what a run does with them."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
from scipy import optimize, special
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

import lockstep as package
from lockstep.addons.confidence.calibration import Calibration
from lockstep.addons.confidence.calibrators import THRESHOLDS, TemperatureScaling, ThresholdTuning
from lockstep.addons.confidence.fitting import fit_calibrations
from lockstep.data.groups import bare
from lockstep.errors import InputError
from lockstep.scoring import Scorer
from lockstep.storage.saved_model import load_network
from lockstep.tasks.batch import Batch
from tests.evaluation.test_scores import label_sets
from tests.support import corpus
from tests.support.plugins import PROBE


def fitted(calibrator, logits, targets, size=64):
    for start in range(0, len(logits), size):
        calibrator.update(torch.tensor(logits[start : start + size]).double(), targets[start : start + size])
    return calibrator.fit()


def temperature(logits, true):
    return fitted(TemperatureScaling(), logits, [[label] for label in true]).temperature


def best_temperature(logits, true):
    spread = 1 / (len(true) + 2)
    targets = np.where(np.eye(logits.shape[1])[true], 1 - spread, spread / (logits.shape[1] - 1))
    loss = lambda value: -(targets * special.log_softmax(logits / value, axis=1)).sum()  # noqa: E731
    return optimize.minimize_scalar(loss, bounds=(0.1, 10), method="bounded").x


def thresholds(probabilities, marks, **options):
    calibrator = ThresholdTuning([str(label) for label in range(marks.shape[1])], **options)
    targets = [row.nonzero()[0].tolist() for row in marks]
    return list(fitted(calibrator, special.logit(probabilities), targets).thresholds.values())


@pytest.mark.parametrize(("factor", "classes"), [(0.3, 2), (1, 5), (4, 20)])
def test_the_temperature_is_scipys_and_undoes_a_known_scale(factor, classes):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(2000, classes)) * 2
    true = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # a draw from the softmax
    found = temperature(logits * factor, true)
    assert found == pytest.approx(best_temperature(logits * factor, true), rel=0.005)
    assert found == pytest.approx(factor, rel=0.1)


def test_a_set_with_no_errors_gives_no_certainty_and_other_odd_sets_stay_in_bounds():
    true = np.arange(60) % 3
    logits = 4.0 * np.eye(3)[true]
    assert special.softmax(logits[0] / temperature(logits, true))[0] == pytest.approx(61 / 62, abs=1e-3)
    assert (temperature(-logits, true), temperature(0 * logits, true), temperature(logits / 1e3, true)) == (10, 1, 0.1)
    assert temperature(np.vstack([logits, [[np.nan, 0, 0]]]), [*true, 0]) == temperature(logits, true)


def noisy_labels(rates, rows=600):
    rng = np.random.default_rng(0)
    marks = rng.random((rows, len(rates))) < rates
    return special.expit(rng.normal(size=marks.shape) + 2.5 * marks + rng.uniform(-4, -1, len(rates))), marks


@pytest.mark.addon("multilabel")
def test_no_candidate_has_a_higher_f1_in_scikit_learn():
    probabilities, marks = noisy_labels([0.05, 0.2, 0.5])
    scores = np.array([sklearn.f1_score(marks, probabilities > each, average=None) for each in THRESHOLDS])
    found = sklearn.f1_score(marks, probabilities > thresholds(probabilities, marks), average=None)
    assert found == pytest.approx(scores.max(0), abs=1e-12) and (found > scores[60]).all()
    (shared,) = set(thresholds(probabilities, marks, shared=True))
    micro = {each: sklearn.f1_score(marks, probabilities > each, average="micro") for each in THRESHOLDS}
    assert micro[shared] == max(micro.values())


@pytest.mark.addon("multilabel")
def test_rare_absent_and_unlearnt_labels_share_a_threshold():
    probabilities, marks = noisy_labels([0.3, 0.3, 0, 0, 0.1])
    marks[:4, 3], probabilities[:4, 3] = True, 0.999
    probabilities[:, 4] = 0.01  # its highest F1 comes from predicting it on every row
    found, shared = thresholds(probabilities, marks), thresholds(probabilities, marks, shared=True)
    assert found[2:] == shared[2:] and found[0] != found[1] and shared[0] > 0.01


@pytest.mark.addon("multilabel")
def test_separated_labels_keep_a_half_or_get_the_middle_of_the_gap():
    marks = np.tile([[True], [False]], (30, 2))
    assert thresholds(np.where(marks, [0.99, 0.27], [0.3, 0.018]), marks) == [0.5, pytest.approx(0.076, abs=0.005)]


def test_totals_do_not_depend_on_order_and_do_not_grow():
    probabilities, marks = noisy_labels([0.2, 0.3, 0.5])
    logits, targets = special.logit(probabilities), [[row.argmax()] for row in marks]
    for build in (TemperatureScaling, lambda: ThresholdTuning("abc")):
        forward, backward = build(), build()
        fitted(forward, logits, targets, 100)
        fitted(backward, logits[::-1].copy(), targets[::-1], 100)
        assert torch.equal(forward.totals, backward.totals) and forward.totals.shape == build().totals.shape


def rows(name, split):
    """A fifth of them have another row's label."""
    rng = random.Random(f"{name} {split}")
    made = [corpus.ROWS[name](rng, i) for i in range(90)]
    return [row | {"label": rng.choice(made)["label"]} if rng.random() < 0.2 else row for row in made]


@pytest.fixture(scope="module")
def options(lockstep, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("calibration"), ("colour", "colours")
    files = [
        f"tasks.{name}.{split}={corpus.write_rows(folder / f'{name}.{split}.jsonl', rows(name, split))}"
        for name in names
        for split in ("train", "val", "test")
    ]
    speed = ("trainer.max_steps=120", "optim.lr=5e-3", "optim.head_lr_factor=3", "model.dropout=0")
    return (lockstep.tasks(*names), *files, *speed, "exact=2", PROBE, "tasks.colours.options.threshold={blue:0.4}")


@pytest.fixture(scope="module")
def run(lockstep, options):
    return lockstep.train(*options)


def saved(run):
    tasks = json.loads((run.dir / "model" / "tasks.json").read_text())["tasks"]
    return {name: task["calibration"] for name, task in tasks.items()}


def without_calibration(run, folder):
    manifest = shutil.copytree(run.dir / "model", folder) / "tasks.json"
    content = json.loads(manifest.read_text())
    for task in content["tasks"].values():
        task["calibration"] = None
    manifest.write_text(json.dumps(content))
    return package.load(folder)


def scores_of(model, split):
    found = model.predict("colours", [row["text"] for row in rows("colours", split)])
    return label_sets([row["label"] for row in rows("colours", split)], [each["prediction"] for each in found])


@pytest.mark.addon("multilabel", "predict", "report")
def test_validation_scores_stay_untuned_and_the_tuned_ones_say_so(run, tmp_path):
    tuned, plain = package.load(run.dir), without_calibration(run, tmp_path / "model")
    for key, model, split in (("val", plain, "val"), ("val_tuned", tuned, "val"), ("test", tuned, "test")):
        expected = scores_of(model, split)
        assert {name: run.metrics[key]["colours"][name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert scores_of(tuned, "val")["f1"] > scores_of(plain, "val")["f1"]
    assert scores_of(tuned, "test") != scores_of(plain, "test")
    sections = [key for key in run.metrics if not key.endswith("_unseen")]  # short texts are in training by chance
    assert sections == ["step", "val", "val_tuned", "test", "intervals", "slices", "labels"]
    assert list(run.metrics["val_tuned"]) == ["colours"]
    for text in (run.output, (run.dir / "report.html").read_text()):
        assert "val_tuned uses the saved thresholds, which were tuned on these same rows" in text
    assert tuned.network.tasks["colours"].thresholds == saved(run)["colours"]["thresholds"] | {"blue": 0.4}


@pytest.mark.addon("multilabel", "predict")
def test_predictions_have_the_temperature_that_scipy_finds(run, tmp_path):
    tuned, plain = package.load(run.dir), without_calibration(run, tmp_path / "model")
    trained = {bare(row["text"]) for name in ("colour", "colours") for row in rows(name, "train")}
    network, val = load_network(run.dir), [row for row in rows("colour", "val") if bare(row["text"]) not in trained]
    task, texts = network.tasks["colour"], [row["text"] for row in val]
    batch = Batch(task.encode([package.Doc((text,)) for text in texts]))
    logits = network("colour", batch).detach().double().numpy()
    found = saved(run)["colour"]["temperature"]
    assert found == pytest.approx(best_temperature(logits, [task.labels.ids[row["label"]] for row in val]), rel=0.005)
    assert abs(found - 1) > 0.02
    for model, divisor in ((tuned, found), (plain, 1)):
        scores = [each["score"] for each in model.predict("colour", texts)]
        assert scores == pytest.approx(special.softmax(logits / divisor, axis=1).max(1), abs=1e-5)


@pytest.mark.addon("evaluate", "multilabel")
def test_evaluate_repeats_the_scores_and_knows_the_validation_rows_under_another_name(lockstep, run, tmp_path):
    output, again = tmp_path / "scores.json", corpus.write_rows(tmp_path / "again.jsonl", rows("colours", "val"))
    for split, changes in (("val", []), ("test", [f"tasks.colours.test={again}"])):
        lockstep.run("evaluate", f"split={split}", *changes, f"output={output}", run_dir=run.dir)
        for suffix in ("", "_tuned"):
            found = json.loads(output.read_text())[split + suffix]["colours"]
            assert found == pytest.approx(run.metrics[f"val{suffix}"]["colours"], abs=1e-6)


@pytest.mark.addon("multilabel", "report")
def test_two_ranks_fit_and_report_the_same(lockstep, options, run):
    two = lockstep.train(*options, "trainer.devices=2")
    assert saved(two) == saved(run) and two.metrics == run.metrics
    pattern = r"<h2>(?:How|Where|What(?! should be done next)).*?(?=<h2>)"
    one, other = (re.findall(pattern, (each.dir / "report.html").read_text(), re.DOTALL) for each in (run, two))
    assert one == other and len(one) == 3


@pytest.mark.addon("multilabel")
def test_a_run_that_was_killed_before_its_scores_calibrates_again(lockstep, options, run, tmp_path):
    folder = shutil.copytree(run.dir, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    (folder / "metrics.json").unlink()
    for step in (2, 5):  # it starts again and then resumes, each time beside a calibration of other weights
        shutil.copy(run.dir / "model" / "tasks.json", folder / "model")
        cut = lockstep.train(*options, run_dir=folder, ok=False, PROBE=f"SIGTERM {step} 0")
        assert saved(cut) == {"colour": None, "colours": None}
    resumed = lockstep.train(*options, run_dir=folder)
    assert saved(resumed) == saved(run) and resumed.metrics == run.metrics


@pytest.mark.addon("export", "multilabel", "predict")
def test_the_code_in_the_exported_cards_gives_the_calibrated_answers(run, tmp_path):
    from lockstep.addons.export.huggingface import export_task

    network, model, names = load_network(run.dir), package.load(run.dir), {}
    for name in network.tasks:
        export_task(network, name, tmp_path / name, "tiny", run.metrics)
        names[name] = {}
        for code in re.findall(r"```python\n(.*?)```", (tmp_path / name / "README.md").read_text(), re.DOTALL):
            exec(code.replace("path/to/this/folder", str(tmp_path / name)), names[name])
    texts = [row["text"] for row in rows("colours", "val")]
    for text, one, several in zip(texts, model.predict("colour", texts), model.predict("colours", texts), strict=True):
        assert names["colour"]["model"](text)[0]["score"] == pytest.approx(one["score"], abs=1e-5)
        expected = dict(zip(several["prediction"], several["score"], strict=True))
        assert names["colours"]["labels"](text) == pytest.approx(expected, abs=1e-5)


@pytest.mark.addon("multilabel")
def test_a_small_validation_set_is_not_fitted(trained):
    assert set(saved(trained).values()) == {None} and "val_tuned" not in trained.metrics
    assert "colours is not calibrated: that takes 50 unseen validation rows, and it has 23" in trained.output


@pytest.mark.addon("multilabel")
@pytest.mark.parametrize(("calibrate", "wanted"), [("false", False), ("null", True)])
def test_fitting_can_be_off_and_covers_a_users_subclass(lockstep, options, tmp_path, calibrate, wanted):
    tasks, val = ("colour", "colours", "pair"), corpus.write_rows(tmp_path / "val.jsonl", rows("pair", "val"))
    keys = [f"tasks.pair.val={val}", "tasks.pair.kind=tests.support.plugins.Ranked"]
    keys += [f"tasks.{name}.options.calibrate={calibrate}" for name in tasks]
    job = lockstep.job(lockstep.tasks(*tasks), *options[1:], *keys)
    fit_calibrations(Scorer(job.network.eval(), job.data.loading), {}, job.splits["val"], {}, (), 0, tmp_path)
    assert [bool(job.network.tasks[name].calibration.rows) for name in tasks] == [wanted] * 3


@pytest.mark.addon("multilabel")
def test_a_users_threshold_wins(lockstep):
    def task(name, *changes):
        return lockstep.job(lockstep.tasks(name), *(f"tasks.{name}.{each}" for each in changes)).network.tasks[name]

    fixed = task("colours", "options.threshold=0.2")
    fixed.calibration = Calibration(thresholds={"red": 0.9})
    logits = torch.tensor([[0.1, 0.3, 0.6]]).double().logit()
    assert fixed.decode(logits, None)[0].labels == ["green", "red"] and fixed.calibrator() is None
    names = task("colours", "labels=[red,green,blue,010]", "options.threshold={010:0.2}").thresholds
    assert names == {"red": 0.5, "green": 0.5, "blue": 0.5, "010": 0.2}
    assert task("colours", "metric=micro_f1").calibrator().shared
    for change, message in [
        ("threshold=1.5", "options.threshold is 1.5; it should be less than 1"),
        ("threshold=[0.5]", "it should be a valid number"),
        ("threshold={rad:0.5}", "'rad' is no label. Did you mean 'red'"),
        ("calibrate=often", "options.calibrate is 'often'; it should be a valid boolean"),
    ]:
        with pytest.raises(InputError, match=message):
            task("colours", f"options.{change}")


@pytest.mark.addon("multilabel", "predict", "report")
def test_the_reports_table_uses_the_saved_thresholds(run):
    val = rows("colours", "val")
    found = [each["prediction"] for each in package.load(run.dir).predict("colours", [row["text"] for row in val])]
    binarizer = MultiLabelBinarizer(classes=corpus.COLOURS)
    scores = sklearn.f1_score(*map(binarizer.fit_transform, ([row["label"] for row in val], found)), average=None)
    errors = (run.dir / "report.html").read_text().partition("Where does it fail?")[2]
    table = errors.partition("<h3>colours (val)</h3>")[2].partition("</table>")[0]
    assert "tuned on these same rows" in table and all(f'">{score:.3f}</td>' in table for score in scores)
