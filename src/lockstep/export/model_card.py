"""The README of an exported model. Its last line is a hash of the rest, which shows whether it was edited."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lockstep.evaluation.selection import task_of
from lockstep.files import write_text
from lockstep.model.network import Network
from lockstep.readers.words import WORD
from lockstep.tasks.base import Task
from lockstep.tasks.multilabel import Multilabel
from lockstep.tasks.ranking import Ranking
from lockstep.tasks.tag_schemes import role_and_type
from lockstep.tasks.tagging import Tagging

log = logging.getLogger(__name__)

CARD, SPARE_CARD, MOVES = "README.md", "README.generated.md", "tag_moves.npy"
MARK = "Fine-tuned with Lockstep"
PIPELINES = {"sequence": "text-classification", "token": "token-classification", "masked_lm": "fill-mask"}


def render_card(network: Network, name: str, encoder: str, metrics: dict[str, Any]) -> str:
    """The card of the task `name`. The arguments are those of `export_task`."""
    task = network.tasks[name]
    sets = [
        (key, split, values)
        for split in ("val", "test")
        for key, values in metrics.get(split, {}).items()
        if task_of(key) == name
    ]
    environment = Environment(loader=PackageLoader("lockstep.export", "."), undefined=StrictUndefined, trim_blocks=True)
    environment.filters["text"] = lambda text: re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(str(text).split()))
    environment.filters["figure"] = _figure
    return environment.get_template("model_card.md.jinja").render(
        mark=MARK,
        task=task,
        others=[other for other in network.tasks if other != name],
        encoder=Path(encoder).name if Path(encoder).is_absolute() else encoder,
        pipeline="sentence-similarity"
        if task.pools_only
        else "text-ranking"
        if isinstance(task, Ranking)
        else PIPELINES.get(task.head),
        options=_pipeline_options(task),
        auto_class=network.head(name).auto_class.__name__,
        tagging=isinstance(task, Tagging),
        multilabel=isinstance(task, Multilabel),
        room=task.max_length - task.tokenizer.special_tokens(1),
        word_pattern=WORD,
        moves_file=MOVES,
        sets=sets,
        scores=list(dict.fromkeys(score for *_, values in sets for score in values)),
    )


def _pipeline_options(task: Task) -> str:
    """The arguments with which `pipeline` treats long texts, several labels and entities as Lockstep does."""
    if task.head == "sequence":
        return ", truncation=True" + ", top_k=None" * (task.problem_type == "multi_label_classification")
    if not (isinstance(task, Tagging) and task.tokenizer.pretrained.is_fast):
        return ""
    # The pipeline joins words into entities only by the prefixes `B-` and `I-`, or by runs of one tag.
    joinable = all(tag == "O" or tag[:2] in ("B-", "I-") or role_and_type(tag) == ("I", tag) for tag in task.labels)
    return ", stride=0" + ', aggregation_strategy="first"' * (task.entities and joinable)


def _figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def _signed(text: str) -> str:
    return f"{text}<!-- generated: {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def write_card(folder: Path, text: str) -> None:
    """Write the card. If the one that is there was edited, keep it and write the new one beside it."""
    path = folder / CARD
    if path.exists():
        earlier = path.read_text(encoding="utf-8", errors="replace")
        if earlier != _signed(earlier.rpartition("<!-- generated: ")[0]):
            log.warning(
                f"{path} is kept, as it may hold your edits. This model's scores are in {SPARE_CARD} beside it."
            )
            path = folder / SPARE_CARD
    write_text(path, _signed(text.rstrip() + "\n\n"))
