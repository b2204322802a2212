"""predict, export, the report, and starting from an earlier run."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import pipeline

import lockstep as package
from lockstep.errors import InputError
from tests.support import corpus
from tests.support.commands import gap

LABELS = ["<script>document.title='ran'</script>", "[red]", "$\\frac{$ ${x}"]
TEXT = "<img src=x onerror=document.title='ran'> [bold]"


@pytest.fixture(scope="module")
def odd_names(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    file = corpus.write_rows(folder / "rows.jsonl", [{"text": TEXT, "label": label} for label in LABELS])
    files = [f"tasks.colour.{split}={file}" for split in ("train", "val")]
    options = (lockstep.tasks("colour"), *files, "tasks.colour.class_weights=null", "trainer.max_steps=2")
    return lockstep.train(*options, RENDER_CHARTS=1), options


@pytest.mark.addon("predict")
def test_a_moved_model_predicts_with_no_network_encoder_or_data(lockstep, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(lockstep.home / "bert", source)
    file = corpus.write_rows(source / "train.jsonl", corpus.rows("colour", "train"))
    run = lockstep.train(lockstep.tasks("colour"), f"model.encoder={source}", f"tasks.colour.train={file}")
    (expected,) = package.load(run.dir).predict("colour", ["1, red"])
    moved = shutil.move(run.dir / "model", tmp_path / "else where")
    shutil.rmtree(source)
    assert {file.suffix for file in moved.iterdir()} == {".json", ".safetensors"}
    output = lockstep.run("predict", "text=1, red", run_dir=moved, HF_HUB_OFFLINE=1).output
    assert json.loads(output) == pytest.approx(expected)


@pytest.mark.addon("predict")
def test_four_threads_get_the_answers_that_one_gets(trained):
    model = package.load(trained.dir)
    requests = [(name, [row["text"]]) for name in ("colour", "places") for row in corpus.rows(name, "val")] * 8
    expected = [model.predict(*request) for request in requests]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda request: model.predict(*request), requests)) == expected


@pytest.mark.addon("predict")
def test_seven_rows_on_two_ranks_are_seven_lines_in_order(lockstep, trained, tmp_path):
    texts = ["red", "a very old blue cat", "green", "NA", "blue", "the red dog", "green cats"]
    (tmp_path / "in.csv").write_text("ID;Text\n" + "".join(f"{i};{text}\n" for i, text in enumerate(texts)))
    output = lockstep.run(
        "predict", "name=colour", "input=in.csv", "trainer.devices=2", run_dir=trained.dir, cwd=tmp_path
    ).output
    expected = [result["score"] for result in package.load(trained.dir).predict("colour", texts)]
    assert [json.loads(line)["score"] for line in output.splitlines()] == pytest.approx(expected, abs=1e-5)


@pytest.mark.addon("predict")
def test_predict_refuses_what_it_cannot_do_and_keeps_the_input(lockstep, trained, tmp_path):
    (tmp_path / "in.txt").write_text("red\n")
    for words, message in [
        (["name=color", "text=a"], "Did you mean 'colour'"),
        (["name=pair", "text=a"], "takes a pair of texts"),
        (["name=colour", "input=in.txt", "output=in.txt"], "also the input"),
    ]:
        output = lockstep.run("predict", *words, run_dir=trained.dir, cwd=tmp_path, ok=False).output
        assert message in output and "Traceback" not in output
    assert (tmp_path / "in.txt").read_text() == "red\n"


@pytest.mark.addon("evaluate")
def test_evaluate_scores_a_new_file(lockstep, trained, tmp_path):
    file = corpus.write_rows(tmp_path / "new.jsonl", corpus.rows("pair", "val")[:5])
    lockstep.run(
        "evaluate", "split=test", f"tasks.pair.test={file}", "output=out.json", run_dir=trained.dir, cwd=tmp_path
    )
    assert json.loads((tmp_path / "out.json").read_text())["test"]["pair"]["examples"] == 5
    refused = lockstep.run("evaluate", "output=out.csv", run_dir=trained.dir, cwd=tmp_path, ok=False)
    assert "output: .csv files cannot be written. Use .json." in refused.output


@pytest.mark.addon("evaluate")
def test_a_held_out_share_is_scored_again_until_its_file_changes(lockstep, tmp_path):
    rows = corpus.rows("pair", "train")
    file = corpus.write_rows(tmp_path / "rows.jsonl", rows)
    run = lockstep.train(lockstep.tasks("pair"), f"tasks.pair.train={file}", "tasks.pair.val=0.3", "seed=5")
    (tmp_path / "link.json").symlink_to(tmp_path / "scores.json")
    lockstep.run("evaluate", f"output={tmp_path / 'link.json'}", run_dir=run.dir)
    assert json.loads((tmp_path / "scores.json").read_text())["val"] == run.metrics["val"]
    corpus.write_rows(file, rows[::-1])
    assert "has changed since training" in lockstep.run("evaluate", run_dir=run.dir, ok=False).output


@pytest.mark.addon("predict")
def test_a_model_of_a_newer_format_is_refused(trained, tmp_path):
    copy = shutil.copytree(trained.dir / "model", tmp_path / "model")
    (copy / "tasks.json").write_text((copy / "tasks.json").read_text().replace('"format": 3', '"format": 4'))
    with pytest.raises(InputError, match="Upgrade"):
        package.load(copy)


@pytest.mark.addon("export", "multilabel", "predict")
def test_pipelines_serve_the_exported_folders(lockstep, trained, tmp_path):
    output = lockstep.run("export", f"output={tmp_path}", run_dir=trained.dir).output
    limit = "  The export reads at most 48 tokens from one end. Lockstep reads a longer input whole, in windows."
    assert {line for line in output.splitlines() if not line.startswith("Wrote ")} == {limit}
    assert {folder.name for folder in tmp_path.iterdir()} == set(corpus.TASKS)
    ours = package.load(trained.dir)

    def both(name, kind, text, **options):
        inputs = {"text": text[0], "text_pair": text[1]} if isinstance(text, tuple) else text
        return pipeline(kind, str(tmp_path / name))(inputs, **options), ours.predict(name, [text])[0]

    served, own = both("colour", "text-classification", "a red cat")
    assert (served[0]["label"], served[0]["score"]) == (own["prediction"], pytest.approx(own["score"], abs=1e-5))
    served, own = both("colours", "text-classification", "red blue", top_k=None)
    assert sorted(each["label"] for each in served if each["score"] > 0.5) == own["prediction"]
    served, own = both("amount", "text-classification", ("very very old", "a dog"))
    assert served["score"] == pytest.approx(own["prediction"], abs=1e-4)
    served, own = both("places", "token-classification", "the red cat", ignore_labels=[])
    assert [each["entity"] for each in served] == own["prediction"]
    served, own = both("cloze", "fill-mask", "the [MASK] dog")
    assert served[0]["score"] == pytest.approx(own["score"][0], abs=1e-5)
    assert f"{trained.metrics['val']['colour']['accuracy']:.4f}" in (tmp_path / "colour" / "README.md").read_text()

    (tmp_path / "pair" / "README.md").write_text("mine")
    assert "no earlier export" in lockstep.run("export", f"output={tmp_path}", run_dir=trained.dir, ok=False).output


@pytest.mark.addon("report")
@pytest.mark.browser
def test_the_report_opens_in_chromium_and_users_text_stays_text(odd_names, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    page = odd_names[0].dir / "report.html"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>ran" not in dom and "<script" not in dom and '<img src="x"' not in dom
    assert "&lt;script&gt;" in dom and "&lt;img src=x" in dom and "[red]" in dom
    assert dom.count('<img src="data:image/svg+xml') == 3
    for heading in ("Scores", "Mix and ranks", "Confusion matrix", "Worst errors", "Settings"):
        assert heading in dom


@pytest.mark.addon("doctor", "export")
def test_users_text_stays_text_in_the_terminal_and_the_model_card(lockstep, odd_names, tmp_path):
    run, options = odd_names
    assert repr(LABELS[2]) in lockstep.run("doctor", *lockstep.defaults, *options, ok=False).output
    assert "'[red]'" in lockstep.train(*options, "tasks.colour.class_weights={red:2}", ok=False).output
    lockstep.run("export", f"output={tmp_path}", run_dir=run.dir)
    assert "\\<script\\>" in (tmp_path / "colour" / "README.md").read_text()


def test_init_from_keeps_the_encoder_and_matching_heads(lockstep, trained):
    renamed = ["tasks.other.kind=classification", f"tasks.other.train={lockstep.home / 'colour.train.jsonl'}"]
    options = (lockstep.tasks("pair", "cloze"), *renamed, f"init_from={trained.dir}", "model.encoder=unused")
    weights = lockstep.train(*options, "optim.lr=0", "trainer.max_steps=1").weights
    kept = {name: weight for name, weight in weights.items() if "for_other" not in name}
    assert gap(kept, {name: trained.weights[name] for name in kept}) == 0
    assert len(lockstep.job(*options).network.new_parameters()) == 2


@pytest.mark.wandb
def test_weights_and_biases_gets_the_logs(lockstep):
    run = lockstep.train(
        lockstep.tasks("pair"), "logger=wandb", "loggers.wandb.offline=true", WANDB_ERROR_REPORTING="false"
    )
    (record,) = run.dir.glob("wandb/offline-run-*/*.wandb")
    assert b"val/pair/accuracy" in record.read_bytes()
