"""A model's `tasks.json`.

Format 3 gave each task its `decided`, and put the `statistics` of its survey in place of `traits`, whose keys were
phrases. Format 1 is that of releases 1 and 2. In format 2, their tasks had the key `release: 2`.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import regex

from lockstep.row_mask import RowMask
from lockstep.seeds import seed_for

FORMAT = 3
_MARKING = {"constrained": True, "overlap": 128}
# The defaults of the shipped kinds' options in release 3.
OPTIONS: dict[str, dict[str, Any]] = {
    "tagging": _MARKING,
    "spans": _MARKING | {"threshold": 0.3},
    "relations": _MARKING | {"threshold": 0.4},
    "mlm": {"mask_share": 0.15},
    "embedding": {"scale": 20.0, "similarity": "cosine", "query_prefix": "", "passage_prefix": ""},
}
# For each trait, the field of the statistics and any key in it. A trait that ends in a space goes on with that key.
STATISTICS = {
    "has character spans": ("with_spans",),
    "has an empty list of spans": ("without_entities",),
    "opens an entity with I-": ("opens_inside",),
    "ends an entity with E- or S-": ("marks_end",),
    "ends an entity with B- or I-": ("leaves_open",),
    "is in a script without spaces": ("unspaced",),
    "has a span that shares its word, so no word has ": ("hidden_tags", "{}"),
    "letters joined as in ": ("joints", "{}"),
    "words of a script without spaces": ("places", "unspaced"),
    "Hangul": ("places", "hangul"),
    "beside a digit": ("places", "digits"),
    "elsewhere": ("places", "elsewhere"),
    "after the prefix ": ("places", "{}-"),
    "before the ending ": ("places", "-{}"),
    "has a span inside another": ("overlaps", "nested"),
    "has spans that cross": ("overlaps", "crossing"),
    "has a span of several types": ("overlaps", "several_types"),
    "has an entity of the type ": ("entity_types", "{}"),
    "unanswerable": ("unanswerable",),
    "words in the answer: ": ("answer_words", "{}"),
    "has a grade other than 0 and 1": ("graded",),
    "has a grade that is no whole number": ("fractional",),
    "has only candidates of equal relevance": ("unranked",),
}
INSIDE_A_WORD, LINK = "a span's edge inside a word: ", "has a link of the types "


def upgraded_manifest(manifest: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The content of `tasks.json` in today's format. `config` is that of the `config.json` beside it."""
    tasks = {
        name: _upgraded_task(task, manifest["format"] == 1, manifest["seed"], config)
        for name, task in manifest["tasks"].items()
    }
    return manifest | {"format": FORMAT, "tasks": tasks}


def decisions_of_release_2(kind: str, is_tagger: bool, config: Mapping[str, Any]) -> dict[str, Any]:
    """Releases 1 and 2 cut long inputs, never cut words, and took the last of two labels as the positive one."""
    of_kind = {
        "positive": 1,
        "cuts": [],
        "joints": {},
        "most_words": 0,
        "relevant_from": 0.0,
        "has_similarities": False,
    }
    options = OPTIONS.get(kind, {}) | ({"overlap": 0} if is_tagger else {})
    decided = {"truncate": "right", "options": options, "prototypes": False, "pretrained_output": False}
    if kind == "embedding":
        if config.get("is_causal") is False and not (config.get("sentence_pooling") or {}).get("pooling"):
            decided["pooling"] = "last"
    elif config.get("use_bidirectional_attention") or config.get("classifier_pooling") == "late":
        decided["pooling"] = "first"
    return decided | {"of_kind": of_kind}


def _upgraded_task(task: dict[str, Any], is_format_1: bool, seed: int, config: Mapping[str, Any]) -> dict[str, Any]:
    spec, survey = dict(task["spec"]), dict(task["survey"])
    is_early, kind = spec.pop("release", None) == 2 or is_format_1, spec["kind"]
    seed = seed if survey.get("seed") is None else survey["seed"]
    statistics = _statistics(survey.get("traits", {})) | ({"grades": survey["grades"]} if survey.get("grades") else {})
    if is_early:
        is_tagger = kind == "tagging" or (kind not in ("qa", "spans", "relations") and bool(survey["counts"]))
        decided = decisions_of_release_2(kind, is_tagger, config)
        if spec.get("options", {}).get("pooling"):
            decided.pop("pooling", None)
        if kind == "ranking" and isinstance(spec.get("text"), list) and len(spec["text"]) > 2:  # they were choices
            spec["options"] = {"triplets": False} | spec.get("options", {})
    else:
        decided = {"truncate": False, "options": OPTIONS.get(kind, {}), "of_kind": _choices(spec, survey, statistics)}
    decided |= {"max_length": task["max_length"], "metric": task["metric"]}
    decided["options"] = decided["options"] | spec.get("options", {})
    decided["prototypes"] = survey.get("prototypes", False)
    if spec.get("truncate") is not None:
        decided["truncate"] = spec["truncate"]
    decided |= {"held_out": survey.get("held_out", ""), "held_share": survey.get("held_share", 0.0)}
    if isinstance(spec.get("val"), float) and not decided["held_out"]:
        held_out = _holdout_of_release_2(survey["rows"] + survey["skipped"], spec["val"], seed)
        decided |= {"held_out": held_out, "held_share": spec["val"]}

    if not survey.get("means") and (survey.get("mean") or survey.get("std") or kind == "regression"):
        survey |= {"means": [survey["mean"]], "stds": [survey["std"]], "rows_per_target": [survey["rows"]]}
    previous = survey.get("forerunner")
    survey |= {"statistics": statistics, "previous_task": previous and _upgraded_task(previous, False, seed, config)}
    for key in ("traits", "mean", "std", "grades", "seed", "held_out", "held_share", "forerunner", "prototypes"):
        survey.pop(key, None)
    return {"calibration": None, "confidence": None} | task | {"spec": spec, "survey": survey, "decided": decided}


def _statistics(traits: Mapping[str, int]) -> dict[str, Any]:
    """A trait of the user's own kind stays under its phrase."""
    statistics: dict[str, Any] = {}
    for trait, count in traits.items():
        trait, path = trait.removeprefix(INSIDE_A_WORD), [trait]
        if trait.startswith(LINK):
            path = ["links", *json.loads(trait.removeprefix(LINK))]
        for start, parts in STATISTICS.items():
            if trait == start or (start.endswith(" ") and trait.startswith(start)):
                path = [part.format(trait.removeprefix(start)) for part in parts]
        branch = statistics
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = count
    return statistics


def _choices(spec: Mapping[str, Any], survey: Mapping[str, Any], statistics: Mapping[str, Any]) -> dict[str, Any]:
    """Where release 3 cut words, and how long it let an answer be. It worked both out anew at each loading."""
    rows = min(survey["rows"], 100_000) if spec.get("rows") else survey["rows"]
    choices: dict[str, Any] = {}
    if spec["kind"] in ("tagging", "spans", "relations") or "places" in statistics:
        choices["cuts"] = _cuts_of_release_3(statistics.get("places", {}), rows)
    if "answer_words" in statistics:
        choices["most_words"] = math.ceil(1.25 * max(map(int, statistics["answer_words"])))
    return choices


def _cuts_of_release_3(counts: Mapping[str, int], rows: int) -> list[str]:
    """The places inside words that are common in so many rows. Many rare Korean endings count as one place."""
    least = dict.fromkeys(("unspaced", "hangul", "digits"), 0.01 * rows) | {"elsewhere": math.inf}
    common = {place: count for place, count in counts.items() if count > least.get(place, max(1, 0.002 * rows))}
    korean = {place: count for place, count in counts.items() if regex.search(r"\p{Hangul}", place)}
    uncovered = sum(count for place, count in korean.items() if place not in common)
    if uncovered > max(0.05 * sum(korean.values()), 0.01 * rows):
        common = {place: count for place, count in common.items() if place not in korean} | {"hangul": uncovered}
    return sorted(common) if sum(common.values()) > 0.01 * rows else []


@lru_cache(maxsize=32)
def _holdout_of_release_2(rows: int, share: float, seed: int) -> str:
    """One row from each of so many equal stretches of the file."""
    held, mask = min(max(1, round(share * rows)), rows - 1), np.zeros(rows, bool)
    for stretch in range(held):
        start, stop = (-(-edge * rows // held) for edge in (stretch, stretch + 1))
        mask[start + seed_for(seed, "holdout", stretch) % (stop - start)] = True
    return RowMask.of(mask).text
