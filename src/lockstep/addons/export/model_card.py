"""The README of an exported model. Its last line is a hash of the rest, which shows whether it was edited."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lockstep.addons.export.recipe import recipe_for
from lockstep.files import write_text
from lockstep.model.network import Network
from lockstep.row_mask import RowMask
from lockstep.scoring import task_of
from lockstep.tasks.base import Task
from lockstep.terminal import figure

log = logging.getLogger(__name__)

CARD, SPARE_CARD = "README.md", "README.generated.md"
MARK = "Fine-tuned with Lockstep"


def render_card(network: Network, name: str, encoder: str, metrics: dict[str, Any]) -> str:
    """The card of the task `name`. The arguments are those of `export_tasks`."""
    task = network.tasks[name]
    sets = [
        (key, split, values)
        for split in ("val", "val_unseen", "test", "test_unseen")
        for key, values in metrics.get(split, {}).items()
        if task_of(key) == name
    ]
    environment = Environment(
        loader=PackageLoader("lockstep.addons.export", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = lambda text: re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(str(text).split()))
    environment.filters["figure"] = figure
    return environment.get_template("model_card.md.jinja").render(
        mark=MARK,
        task=task,
        rows=_training_rows(task),
        others=[other for other in network.tasks if other != name],
        encoder=Path(encoder).name if Path(encoder).is_absolute() else encoder,
        recipe=recipe_for(task),
        sets=sets,
        scores=list(dict.fromkeys(score for *_, values in sets for score in values)),
    )


def _training_rows(task: Task) -> str:
    """Without those of a `val` share. The share also has rows with no label, which the survey does not count."""
    survey, held_out = task.survey, task.decided.held_out
    if not held_out:
        return f"{survey.rows:,}"
    rows = round(survey.rows * (1 - RowMask(held_out).mask(survey.all_rows).mean()))
    return f"about {rows:,}" if survey.skipped else f"{rows:,}"


def has_our_card(folder: Path) -> bool:
    """Whether `folder` is an earlier export."""
    return (folder / CARD).is_file() and MARK.encode() in (folder / CARD).read_bytes()


def _signed(text: str) -> str:
    return f"{text}<!-- generated: {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def write_card(ready: Path, folder: Path, text: str) -> None:
    """Write the card to `ready`, whose files will go to `folder`. If the card there was edited, take another name."""
    path, name = folder / CARD, CARD
    if path.exists():
        earlier = path.read_text(encoding="utf-8", errors="replace")
        if earlier != _signed(earlier.rpartition("<!-- generated: ")[0]):
            log.warning(
                f"{path} is kept, as it may hold your edits. This model's scores are in {SPARE_CARD} beside it."
            )
            name = SPARE_CARD
    write_text(ready / name, _signed(text.rstrip() + "\n\n"))
