"""The token cache, streams, holdouts and the table before training."""

import os
import signal
from unittest.mock import Mock

import datasets
import pytest

from lockstep.data.loading import EvaluationLoader, Loading
from lockstep.data.overview import show_overview
from lockstep.errors import InputError
from lockstep.mixing import MixedLoader
from lockstep.readers import formats
from tests.support import corpus, encoders
from tests.support.commands import wait_for
from tests.support.needs import with_addon

TROUBLED = "tasks.colour.kind=tests.support.plugins.Troubled"


def test_the_cache_is_reused_until_the_file_or_the_tokenizer_changes(lockstep, tmp_path):
    file = corpus.write_rows(tmp_path / "train.jsonl", corpus.rows("colour", "train"))
    encoder = encoders.build("bert", tmp_path / "bert")
    options = (lockstep.tasks("colour"), f"tasks.colour.train={file}", "tasks.colour.val=null")

    def builds():
        before = set(tmp_path.glob("cache/*.arrow"))
        lockstep.job(*options, f"data.cache_dir={tmp_path / 'cache'}", f"model.encoder={encoder}")
        return len(set(tmp_path.glob("cache/*.arrow")) - before)

    assert (builds(), builds()) == (1, 0)
    stamp = file.stat()
    file.write_text(file.read_text().replace("cat", "dog"))
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # same size, same time
    assert (builds(), builds()) == (1, 0)
    encoders.tokenizer("xlnet").save_pretrained(encoder)
    assert (builds(), builds()) == (1, 0)


@pytest.mark.parametrize(
    "keys", [{}, {"weight": "weight", "split_by": "user"}, with_addon("analysis", {"slices": "channel"})], ids=str
)
@pytest.mark.parametrize("name", corpus.present("colour", "colours", "amount", "places", "where", "cloze"))
def test_a_file_with_a_val_share_is_parsed_once_and_then_comes_from_the_cache(
    lockstep, tmp_path, monkeypatch, name, keys
):
    records = corpus.rows(name, "train")
    records = [row | {"weight": 1 + i % 2, "user": i // 2, "channel": i % 3} for i, row in enumerate(records)]
    file = corpus.write_rows(tmp_path / "rows.jsonl", records)
    tasks = corpus.write_tasks(
        tmp_path / "t.yaml", {name: corpus.TASKS[name] | keys | {"train": str(file), "val": 0.3}}
    )
    parser = Mock(wraps=formats.PARSERS["jsonl"])
    monkeypatch.setitem(formats.PARSERS, "jsonl", parser)

    def parses():
        parser.reset_mock()
        job = lockstep.job(f"task={tasks}", f"data.cache_dir={tmp_path / 'cache'}")
        show_overview(job.splits, job.plan, job.data.training_feeds)
        feeds = [job.splits[split][name] for split in ("train", "val")]
        lines = [feed.file[row].doc.meta.line for feed in feeds for row in range(len(feed))]
        assert sorted(lines) == list(range(1, len(records) + 1))
        return parser.call_count

    assert (parses(), parses()) == (1, 0)


@pytest.mark.addon("search")
def test_search_data_is_not_parsed_again_for_the_checks_of_its_columns(prepare, task, monkeypatch, caplog):
    records = [{"q": f"red {i}", "p": f"blue {i}", "score": i % 2} for i in range(20)]
    keys = task(records, kind="embedding", text=["q", "p"])
    prepare(t=keys)
    caplog.clear()
    monkeypatch.delitem(formats.PARSERS, "jsonl")
    prepare(t=keys)
    assert "does not read the column 'score'" in caplog.text


@pytest.mark.addon("search")
@pytest.mark.parametrize("earlier", [{"options": {"triplets": True}}, {"kind": "embedding"}], ids=["options", "embeds"])
def test_the_cache_tells_apart_readers_that_ask_for_the_same_columns(prepare, task, earlier):
    records = [{"q": f"red {i}", "positive": f"blue {i}", "negative": f"green {i}", "label": 1} for i in range(20)]
    keys = task(records, kind="ranking", text=["q", "positive", "negative"])
    prepare(t=keys | earlier)
    with pytest.raises(InputError, match="has a label column"):
        prepare(t=keys)


def test_a_kill_during_the_build_and_two_jobs_at_once_leave_it_sound(lockstep, tmp_path):
    options = (lockstep.tasks("colour"), TROUBLED, "trainer.max_steps=3")
    killed = lockstep.start_training(*options, f"data.cache_dir={tmp_path}", TROUBLE="slow start")
    wait_for(lambda: list(tmp_path.glob(".*.arrow.partial")), "the build")
    os.kill(killed.pid, signal.SIGKILL)
    killed.finish(ok=False)
    both = [lockstep.start_training(*options, f"data.cache_dir={tmp_path}", TROUBLE="slow start") for _ in range(2)]
    assert sum(run.finish().output.count("Tokenising") for run in both) == 2  # train and val, once each
    assert both[0].metrics == both[1].metrics == lockstep.train(*options).metrics
    assert not list(tmp_path.glob(".*.partial"))


def test_examples_are_found_across_the_caches_chunks(lockstep, tmp_path):
    (tmp_path / "many.txt").write_text("".join("red " * (row % 7 + 1) + "\n" for row in range(2500)))
    file = (
        lockstep.job(lockstep.tasks("cloze"), f"tasks.cloze.train={tmp_path / 'many.txt'}")
        .splits["train"]["cloze"]
        .file
    )
    for row in (0, 1023, 1024, 2499):
        assert (file[row].doc.meta.line, len(file[row].ids), file.tokens[row]) == (row + 1, row % 7 + 3, row % 7 + 3)


@pytest.fixture
def eleven_lines(lockstep, tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"{word}\n" for word in corpus.WORDS[:11]))
    options = [f"tasks.cloze.{split}={tmp_path / 'lines.txt'}" for split in ("train", "val")]
    options += ["tasks.cloze.streaming=true", "tasks.cloze.shuffle_buffer=6", f"data.cache_dir={tmp_path / 'cache'}"]
    return lambda *more: lockstep.job(lockstep.tasks("cloze"), *options, *more)


def lines_of(batch):
    return [example.doc.meta.line for example in batch.data.examples] if batch.ids else []


def test_a_stream_of_11_lines_on_2_ranks_with_2_workers_gives_each_line_once_a_pass(eleven_lines, tmp_path):
    def steps(rank, first=0):
        options = {"rank": rank, "ranks": 2, "num_workers": 2, "first_step": lambda: first}
        return [
            lines_of(batch)
            for batch, *_ in MixedLoader(eleven_lines().splits["train"], batch_size=5, steps=6, **options)
        ]

    ranks = [steps(0), steps(1)]
    passes = [[line for step in range(start, start + 3) for rank in ranks for line in rank[step]] for start in (0, 3)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(1, 12)) and passes[0] != passes[1]
    assert steps(1, first=4) == ranks[1][4:]
    loaders = [EvaluationLoader(eleven_lines().splits["val"], Loading(3, None, rank, 2, 2)) for rank in (0, 1)]
    scored = [[batch for (step,) in loader for batch in step] for loader in loaders]
    assert sorted(line for batches in scored for batch in batches for line in lines_of(batch)) == list(range(1, 12))
    assert not [*tmp_path.glob("cache/*.arrow"), *tmp_path.glob("cache/*.docs")]


def test_a_stream_that_ends_before_its_stated_length_says_so(eleven_lines, tmp_path):
    with pytest.raises(InputError, match=r"has only 11"):
        eleven_lines("tasks.cloze.rows=50")
    feeds = eleven_lines("tasks.cloze.rows=10").splits["train"]
    (tmp_path / "lines.txt").write_text("red\n")
    with pytest.raises(InputError, match=r"ended before row 10"):
        list(MixedLoader(feeds, batch_size=5, num_workers=1))


def test_tasks_on_one_file_skip_their_own_empty_labels_and_hold_out_the_same_rows(lockstep, tmp_path):
    rows = [f"red {i},{'ab'[i % 2]},{i if i % 4 else ''}\n" for i in range(40)]
    (tmp_path / "both.csv").write_text("text,topic,stars\n" + "".join(rows))
    shared = {"train": str(tmp_path / "both.csv"), "val": 0.25}
    tasks = {"type": {"kind": "classification", "label": "topic"}, "stars": {"kind": "regression", "label": "stars"}}
    file = corpus.write_tasks(tmp_path / "tasks.yaml", {name: task | shared for name, task in tasks.items()})
    splits = lockstep.job(f"task={file}").splits
    lines = {
        (split, name): {doc.meta.line for doc in splits[split][name].docs}
        for split in ("train", "val")
        for name in tasks
    }
    assert (len(lines["val", "type"]), len(lines["train", "type"] - lines["val", "type"])) == (10, 30)
    assert lines["val", "stars"] <= lines["val", "type"] and len(lines["val", "stars"] | lines["train", "stars"]) == 30

    output = lockstep.train(f"task={file}", "trainer.max_steps=10", "mixing=round_robin", "data.max_length=3").output
    row = next(line.split() for line in output.splitlines() if line.startswith("type "))
    assert row == ["type", "classification", "30", "0", "10", "2", "50.0%", "1.00", "100.0%"]
    assert output.count("stars skips") == output.count("stars skips 10 rows") == 1


def test_the_glue_recipes_read_a_hub_repository_and_a_folder_alike(lockstep, tmp_path):
    columns = {"cola": ["sentence"], "sst2": ["sentence"], "qqp": ["question1", "question2"]}
    columns |= {"mnli": ["premise", "hypothesis"], "qnli": ["question", "sentence"]}
    in_files = {
        "cola": (None, "x\t{n}\t\t{0}"),
        "sst2": ("sentence\tlabel", "{0}\t{n}"),
        "mrpc": ("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String", "{n}\t1\t2\t{0}\t{1}"),
        "qqp": ("id\tquestion1\tquestion2\tis_duplicate", "1\t{0}\t{1}\t{n}"),
        "stsb": ("sentence1\tsentence2\tscore", "{0}\t{1}\t{n}"),
        "mnli": ("sentence1\tsentence2\tlabel1\tgold_label", "{0}\t{1}\tx\t{name}"),
        "qnli": ("index\tquestion\tsentence\tlabel", "1\t{0}\t{1}\t{name}"),
        "rte": ("index\tsentence1\tsentence2\tlabel", "1\t{0}\t{1}\t{name}"),
        "wnli": ("index\tsentence1\tsentence2\tlabel", "1\t{0}\t{1}\t{n}"),
    }
    specs = lockstep.settings("experiment=glue", f"task=[{','.join(in_files)}]", "glue.dir=.").tasks
    card = "---\nconfigs:\n"
    for name, (header, line) in in_files.items():
        spec, texts = specs[name], [("red cat", "a dog"), ("blue", "oslo")]
        files = {"train": spec.train}
        files |= {f"validation_{k}": v for k, v in spec.val.items()} if name == "mnli" else {"validation": spec.val}
        card += f"- config_name: {name}\n  data_files:\n"
        table = dict(zip(columns.get(name, ["sentence1", "sentence2"]), zip(*texts, strict=True), strict=False))
        table = datasets.Dataset.from_dict(table | {"label": [0, 1]})
        table = table.cast_column("label", datasets.ClassLabel(names=spec.labels)) if spec.labels else table
        for split, file in files.items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            rows = [line.format(*pair, n=n, name=(spec.labels or "01")[n]) for n, pair in enumerate(texts)]
            (tmp_path / file).write_text("\n".join(filter(None, [header, *rows])))
            table.to_parquet(tmp_path / "hub" / name / f"{split}.parquet")
            card += f"  - split: {split}\n    path: {name}/{split}.parquet\n"
    (tmp_path / "hub" / "README.md").write_text(card + "---\n")

    tasks = f"task=[{','.join(in_files)}]"
    hub, folder = (
        lockstep.job(tasks, where).splits for where in (f"glue.hub={tmp_path / 'hub'}", f"glue.dir={tmp_path}")
    )
    assert {"mnli/matched", "mnli/mismatched"} < set(hub["val"]) and len(hub["train"]) == 9
    for split in ("train", "val"):
        for name, feed in hub[split].items():
            ours, theirs = feed.file[1], folder[split][name].file[1]
            assert (ours.ids, ours.target) == (theirs.ids, [1]) and theirs.target == [1]
