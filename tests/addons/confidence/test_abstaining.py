"""A classifier's confidence and threshold against SciPy and scikit-learn, and what the commands do with them."""

import json
import random
import re
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.covariance import ShrunkCovariance
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

import lockstep as package
from lockstep.addons.confidence import command
from lockstep.addons.confidence.answers import fit_threshold, rows_needed
from lockstep.addons.confidence.calibration import CLASS_VECTORS, HALVING, SHRINKAGE, ClassVectors
from lockstep.addons.confidence.fitting import sample_by_class
from lockstep.config.arguments import parse
from lockstep.errors import InputError
from tests.support import corpus

ABSTAIN = "tasks.colour.options.abstain"


def clusters(seed, rows):
    rng, classes = np.random.default_rng(seed), np.arange(rows) % 3
    return 3 * np.eye(40)[classes] + rng.normal(size=(rows, 40)) * np.geomspace(0.5, 0.05, 40), classes


def likeness(vectors, classes, new, new_classes, out_of_scope=(), labels=3):
    others = torch.tensor(np.reshape(out_of_scope, (-1, 40)))
    fitted = ClassVectors.fit(torch.tensor(vectors), torch.tensor(classes), torch.tensor(classes) >= 0, others, labels)
    return fitted and fitted.likeness(torch.tensor(new), torch.tensor(new_classes), torch.tensor(True)).numpy()


@pytest.mark.parametrize("rows", [30, 600])
def test_the_distance_is_that_of_scikit_learn_and_a_new_row_lies_at_about_one(rows):
    (vectors, classes), (new, new_classes) = clusters(0, rows), clusters(1, 300)
    means = np.stack([normalize(vectors)[classes == each].mean(0) for each in range(3)])
    reference = ShrunkCovariance(shrinkage=SHRINKAGE, assume_centered=True).fit(normalize(vectors) - means[classes])
    squared = HALVING * np.sqrt(1 / likeness(vectors, classes, new, new_classes) - 1)
    ratios = squared / reference.mahalanobis(normalize(new) - means[new_classes])
    assert ratios == pytest.approx(ratios[0], rel=1e-4) and 0.8 < np.median(squared) < 1.25


def test_out_of_scope_vectors_lower_their_neighbours_and_a_class_with_no_spread_lowers_nothing():
    (vectors, classes), (new, new_classes) = clusters(0, 90), clusters(1, 30)
    lowered = likeness(vectors, classes, new, new_classes, new[:1] + 0.01) / likeness(
        vectors, classes, new, new_classes
    )
    assert lowered[0] < 0.01 and lowered[new_classes != 0].min() > 0.9
    assert likeness(vectors, classes, new[:1], np.array([3]), labels=4).tolist() == [1]
    assert likeness(vectors[:3], classes[:3], new, new_classes) is None


@pytest.mark.parametrize("accuracy", [0.5, 0.8, 0.9, 0.999])
def test_the_threshold_answers_the_most_rows_that_show_the_accuracy(accuracy):
    rng = np.random.default_rng(0)
    confidence = rng.random(300).round(2)  # with ties and zeros
    right = rng.random(300) < 0.4 + 0.6 * confidence

    def shown(answered):
        test = stats.binomtest(int(right[answered].sum()), int(answered.sum()))
        return test.proportion_ci(2 * stats.norm.cdf(1) - 1, "wilson").low

    by_value = {value: shown(confidence >= value) for value in set(confidence) - {0}}
    least = min((value for value, found in by_value.items() if found >= accuracy), default=2)
    threshold, best = fit_threshold(confidence, right, accuracy)
    assert ((confidence > threshold) == (confidence >= least)).all() and best == pytest.approx(max(by_value.values()))
    assert (threshold == 1) == (accuracy == 0.999)


@pytest.mark.parametrize("accuracy", [0.99, 0.999])
def test_the_rows_needed_are_the_fewest_that_can_show_the_accuracy(accuracy):
    rows = rows_needed(accuracy)
    assert [fit_threshold(np.full(n, 0.5), np.ones(n, bool), accuracy)[0] < 1 for n in (rows - 1, rows)] == [0, 1]


def rows(split):
    """Outside training, some rows lack their colour. So the model errs where it should be unsure."""
    rng = random.Random(split)
    made = [corpus.classification(rng, i) for i in range(120)]
    return [row | {"text": corpus.sentence(rng)} if split != "train" and rng.random() < 0.3 else row for row in made]


def out_of_scope(name):
    rng = random.Random(name)
    return [corpus.sentence(rng, rng.choice(corpus.PLACES)) for _ in range(30)]


TEXTS = [*(row["text"] for row in rows("test")), *out_of_scope("test"), "???", "the cat red " * 100, ""]


@pytest.fixture(scope="module")
def options(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("abstaining")
    files = [f"tasks.colour.{s}={corpus.write_rows(folder / f'{s}.jsonl', rows(s))}" for s in ("train", "val", "test")]
    (folder / "other.txt").write_text("\n".join(out_of_scope("val")))
    files.append(f"tasks.colour.out_of_scope={folder / 'other.txt'}")
    speed = ("trainer.max_steps=120", "optim.lr=5e-3", "optim.head_lr_factor=3", "model.dropout=0")
    return (lockstep.tasks("colour"), *files, *speed, f"{ABSTAIN}=0.9", "exact=3", "tasks.colour.truncate=false")


@pytest.fixture(scope="module")
def run(lockstep, options):
    return lockstep.train(*options)


def saved(folder):
    return json.loads((folder / "model" / "tasks.json").read_text())["tasks"]["colour"]["confidence"]


@pytest.mark.addon("predict", "report")
def test_results_abstain_under_the_threshold_and_the_table_keeps_their_labels(run):
    *results, empty = package.load(run.dir).predict("colour", TEXTS, top_k=1)
    threshold = saved(run.dir)["threshold"]["value"]
    for each in results:
        assert each["abstained"] == (each["confidence"] <= threshold) == (each["prediction"] is None)
        assert 0 <= each["confidence"] < each["score"]
    assert 0.2 < np.mean([each["abstained"] for each in results]) < 0.8 and results[-2]["confidence"] == 0
    assert (empty["prediction"], empty["confidence"], empty["abstained"]) == (None, None, True)
    table = pd.read_parquet(run.dir / "predictions" / "test" / "colour.parquet")
    assert table["prediction"].tolist() == [next(iter(each["scores"])) for each in results[:120]]
    assert table["confidence"].tolist() == pytest.approx([each["confidence"] for each in results[:120]], abs=1e-4)
    found = run.metrics["rejection"]
    assert found["val"]["colour"]["accuracy"] >= 0.9 > run.metrics["val"]["colour"]["accuracy"]
    assert [found[split]["colour"]["fitted_on"] for split in found] == [["rows", "out_of_scope"], ["out_of_scope"]]
    for text in (run.output, (run.dir / "report.html").read_text()):
        assert "accuracy of the answers" in text and "fitted on these val rows and these out-of-scope texts" in text


@pytest.mark.addon("evaluate", "predict")
def test_evaluate_scores_the_rejection_of_new_texts(lockstep, run, tmp_path):
    file = corpus.write_rows(tmp_path / "other.jsonl", [{"text": text} for text in ["", *out_of_scope("test")]])
    keys = ("split=test", f"tasks.colour.out_of_scope={file}", f"output={tmp_path / 'scores.json'}")
    assert "optimistic" not in lockstep.run("evaluate", *keys, run_dir=run.dir).output
    results = pd.DataFrame(package.load(run.dir).predict("colour", TEXTS[:150]))
    known, answered = results[:120], ~results["abstained"][:120]
    expected = {
        "answered": answered.mean(),
        "accuracy": (known["prediction"] == [row["label"] for row in rows("test")])[answered].mean(),
        "out_of_scope": 30,
        "rejected": results["abstained"][120:].mean(),
        "auroc": roc_auc_score(results.index < 120, results["confidence"]),
    }
    found = json.loads((tmp_path / "scores.json").read_text())["rejection"]["test"]["colour"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert found["auroc"] > roc_auc_score(results.index < 120, results["score"])


@pytest.mark.addon("update")
@pytest.mark.parametrize("key", ["protection.rehearse=false", "model.freeze=true"])
def test_a_kept_task_is_fitted_again_unless_the_encoder_is_frozen(lockstep, run, key):
    keys = (lockstep.tasks("pair"), "trainer.max_steps=10", "optim.lr=1e-2", f"init_from={run.dir}", "keep_tasks=true")
    update = lockstep.train(*keys, "protection.weight=0", key)
    before, after = saved(run.dir), saved(update.dir)
    for part in ("classes", "threshold"):
        assert after[part] and (after[part] == before[part]) == (key == "model.freeze=true")


@pytest.mark.addon("update")
def test_a_kept_task_loses_its_fit_at_once_and_is_refused_without_its_validation_rows(lockstep, run, tmp_path):
    keys = (lockstep.tasks("pair"), "keep_tasks=true")
    kept = lockstep.job(*keys, f"init_from={run.dir}").network.tasks["colour"]
    assert kept.calibration.as_json()["confidence"] is None  # so a model saved before the end has nothing stale
    manifest = shutil.copytree(run.dir / "model", tmp_path / "model") / "tasks.json"
    manifest.write_text(manifest.read_text().replace("val.jsonl", "gone.jsonl"))
    with pytest.raises(InputError, match=r"and it has 0\. This update moves the encoder"):
        lockstep.job(*keys, f"init_from={manifest.parent}")


def abstain(run_dir, *words):
    return command.run(parse([f"run_dir={run_dir}", *words], "abstain", ""))


@pytest.mark.addon("predict", "export")
def test_an_accuracy_that_cannot_be_reached_gets_no_answers_and_says_what_can(lockstep, options, tmp_path, caplog):
    run = lockstep.train(*options, "trainer.max_steps=1", f"{ABSTAIN}=0.99")
    assert "Warning: colour abstains on EVERY input: no threshold shows an accuracy of 0.99" in run.output
    assert run.metrics["rejection"]["val"]["colour"].items() >= {("answered", 0), ("accuracy", None), ("rejected", 1)}
    assert all(each["abstained"] for each in package.load(run.dir).predict("colour", TEXTS))
    (remedy,) = re.findall(r"`lockstep (abstain .*)`", caplog.text)
    assert remedy in run.output and remedy in lockstep.run("export", f"output={tmp_path}", run_dir=run.dir).output
    card = (tmp_path / "colour" / "README.md").read_text()
    assert remedy.split()[-1] in card and str(run.dir) not in card

    earlier = shutil.copytree(run.dir / "model", tmp_path / "earlier") / "tasks.json"
    earlier.write_text(re.sub(r',\s*"reachable": [\d.]+', "", earlier.read_text()))
    package.load(earlier.parent)
    assert "`lockstep abstain run_dir=RUN name=colour accuracy=LEVEL`, and then copy" in caplog.text

    caplog.clear()
    abstain(run.dir, *remedy.split()[1:])
    assert not all(each["abstained"] for each in package.load(run.dir).predict("colour", TEXTS))
    assert "EVERY" not in caplog.text


@pytest.mark.addon("predict")
def test_a_new_accuracy_gives_the_model_that_training_gives(run, tmp_path, monkeypatch):
    folder = shutil.copytree(run.dir, tmp_path / "run")
    manifest = folder / "model" / "tasks.json"
    before = manifest.read_text().replace("val.jsonl", "gone.jsonl")
    manifest.write_text(before)

    def answered(accuracy):
        abstain(folder, f"accuracy={accuracy}")
        return sum(each["prediction"] is not None for each in package.load(folder).predict("colour", TEXTS))

    assert answered("null") == len(TEXTS) - 1 > answered(0.6) > answered(0.9)
    assert manifest.read_text() == before
    for word, message in [
        ("accuracy=0.99", "you can ask for is 0.9"),
        ("accuracy=0.999", "takes 999 different"),
        ("accuracy=90", "less than 1"),
        ("name=color", "Did you mean"),
        ("optim.lr=0", "optim.lr"),
    ]:
        with pytest.raises(InputError, match=message):
            abstain(folder, "accuracy=0.6", word)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", Mock(side_effect=KeyboardInterrupt))
        abstain(folder, "accuracy=0.6")
    assert manifest.read_text() == before

    (folder / "abstaining" / "colour.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"colour\.npz is damaged"):
        abstain(folder, "accuracy=0.6")


@pytest.mark.addon("migrations", "analysis")
def test_a_run_that_saved_no_table_is_fitted_on_its_scored_rows_if_they_say_all(run, tmp_path):
    folder = shutil.copytree(run.dir, tmp_path / "run", ignore=shutil.ignore_patterns("abstaining"))
    with pytest.raises(InputError, match="has no table"):
        abstain(folder, "accuracy=0.8")
    manifest = json.loads((folder / "model" / "tasks.json").read_text())
    del manifest["tasks"]["colour"]["spec"]["out_of_scope"]
    (folder / "model" / "tasks.json").write_text(json.dumps(manifest))
    (folder / "metrics.json").write_text("{}")  # no row was seen
    abstain(folder, "accuracy=0.9")
    table = pd.read_parquet(folder / "predictions" / "val" / "colour.parquet")
    answered = table[table["confidence"] > saved(folder)["threshold"]["value"]]
    assert 0.9 < (answered["truth"] == answered["prediction"]).mean() < 0.95


def test_copies_of_a_text_count_once(lockstep, tmp_path):
    copies = [row | {"text": row["text"] + "!" * i} for row in rows("val")[:20] for i in range(5)]
    val = corpus.write_rows(tmp_path / "val.jsonl", copies)
    with pytest.raises(InputError, match=r"takes 50 unseen validation rows, and it has 20\."):
        lockstep.job(lockstep.tasks("colour"), f"tasks.colour.val={val}", f"{ABSTAIN}=0.9")
    confidence, right = np.linspace(0.1, 0.9, 60), np.arange(60) > 9
    fivefold = fit_threshold(confidence.repeat(5), right.repeat(5), 0.9, np.arange(60).repeat(5))
    assert fivefold == pytest.approx(fit_threshold(confidence, right, 0.9))


@pytest.mark.addon("multilabel")
@pytest.mark.parametrize(
    ("key", "message"),
    [
        (f"{ABSTAIN}=0.9", "a threshold for 0.9 takes 50 unseen validation rows, and it has 23"),
        (f"{ABSTAIN}=95", "abstain is 95; it should be less than 1. It is the share of .*, such as 0.95"),
        (f"{ABSTAIN}=true", "abstain is True; it should be a valid number"),
        ("tasks.colour.out_of_scope=gone.txt", "tasks.colour.out_of_scope: "),
        ("tasks.colours.out_of_scope=gone.txt", "the kind multilabel gives no `confidence`"),
    ],
)
def test_keys_that_cannot_work_are_refused_before_training(lockstep, key, message):
    with pytest.raises(InputError, match=message):
        lockstep.job(lockstep.tasks("colour", "colours"), key)


@pytest.mark.addon("predict")
def test_damaged_vectors_are_refused_and_an_unfinished_model_says_that_it_will_not_abstain(run, tmp_path, caplog):
    folder = shutil.copytree(run.dir / "model", tmp_path / "model")
    content = bytearray((folder / CLASS_VECTORS).read_bytes())
    content[-20] ^= 1
    (folder / CLASS_VECTORS).write_bytes(content)
    with pytest.raises(InputError, match=f"{CLASS_VECTORS} is damaged"):
        package.load(folder)
    manifest = json.loads((folder / "tasks.json").read_text())
    manifest["tasks"]["colour"]["confidence"] = None
    (folder / "tasks.json").write_text(json.dumps(manifest))
    (result,) = package.load(folder).predict("colour", ["red"])
    assert result["confidence"] == result["score"] and "colour will not abstain" in caplog.text


def test_a_sample_finds_a_rare_class_at_the_end_of_a_file(lockstep, tmp_path):
    made = [{"text": "a", "label": label} for label in ["red"] * 300 + ["green"] * 300 + ["blue"] * 2]
    keys = [f"tasks.{name}.train={corpus.write_rows(tmp_path / 'sorted.jsonl', made)}" for name in ("colour", "flow")]
    for feed in lockstep.job(lockstep.tasks("colour", "flow"), *keys).splits["train"].values():
        labels = [label for example in sample_by_class(feed, 5).file for label in example.doc.labels]
        assert sorted(labels) == ["blue"] * 2 + ["green"] * 5 + ["red"] * 5
