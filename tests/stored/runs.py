"""The commands that made the stored runs. The tests repeat them, so an entry never changes once its release is out."""

PROBE = "callbacks.probe._target_=tests.support.plugins.Probe"
SMALL = ("model.encoder=bert", "data.batch_size=7", "trainer.accelerator=cpu", "trainer.check_val_every_n_epoch=null")
SMALL += (PROBE,)
FLOAT64 = (*SMALL, "trainer.precision=64-true")

# Each run's settings, and the PROBE that interrupted it.
RUNS = {
    "release_1/all_kinds": (
        (
            *(*FLOAT64, "task=tasks/all.yaml", "optim.lr=1e-3", "model.dropout=0", "trainer.max_steps=30"),
            *("trainer.val_check_interval=8", "early_stopping.patience=3", "early_stopping.min_delta=9"),
            *("checkpoint.every_n_steps=8", "checkpoint.keep=3"),
        ),
        "term-in-validation 16 0",
    ),
    "release_1/default_dropout": ((*SMALL, "task=tasks/colour.yaml", "optim.lr=1e-3"), "SIGTERM 3 0"),
    "release_2/all_kinds": (
        (
            *(*FLOAT64, "task=[tasks/all.yaml,tasks/search.yaml,tasks/joined.yaml]", "mixing=round_robin"),
            *("optim.lr=1e-3", "model.dropout=null", "trainer.max_steps=36", "trainer.val_check_interval=12"),
        ),
        "SIGTERM 17 0",
    ),
    # It has the default rate and dropout, and rows that its seed held out.
    "release_2/update": (
        (
            *(*FLOAT64, "task=tasks/colour.yaml", "tasks.colour.val=0.3", "seed=3", "model.lora.rank=2"),
            *("init_from=release_2/all_kinds/finished", "keep_tasks=true", "teacher=release_2/all_kinds/finished"),
            *("trainer.max_steps=16", "checkpoint.select=last"),
        ),
        "SIGTERM 6 0",
    ),
    "release_3/all_kinds": (
        (
            *(*FLOAT64, "task=[tasks/all.yaml,tasks/search.yaml,tasks/joined.yaml,tasks/marks.yaml]"),
            *("mixing=round_robin", "optim.lr=3e-3", "trainer.max_steps=150", "trainer.val_check_interval=75"),
        ),
        "SIGTERM 134 0",
    ),
    # A task gains a class, and the others are kept.
    "release_3/update": (
        (
            *(*FLOAT64, "task=tasks/new_hue.yaml", "init_from=release_3/all_kinds/finished", "keep_tasks=true"),
            *("trainer.max_steps=8", "checkpoint.select=last"),
        ),
        "SIGTERM 3 0",
    ),
}
FOLDS = (*FLOAT64, "task=tasks/folded.yaml", "folds=2", "optim.lr=3e-3", "trainer.max_steps=9")

# What each model was asked, if it has the task. The answers are in its `predictions.json`.
INPUTS = {
    "colour": ["red", "the old blue cat"],
    "pair": [["a dog", "very green"]],
    "colours": ["red cats near blue"],
    "amount": [["very very old", "a dog"]],
    "places": [["the", "red", "cat", "near", "new", "oslo"]],
    "where": [["where is?", "the dog is near lima"]],
    "cloze": ["the [MASK] dog"],
    "flow": ["green dogs"],
    "search": ["red cat"],
    "rerank": [["red", ["a red cat", "oslo"]]],
    "choose": [["a dog", "very", "old", "old cat"]],
    "topic": ["red cat near new paris"],
    "slots": ["red cat near new paris"],
    "things": ["old dog reds near oslo"],
    "links": ["old dog reds near oslo"],
    "stems": ["old dog reds near oslo"],
    "hue": ["the green cat", "?"],
}
