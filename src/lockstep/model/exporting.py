"""One task as its family's own `AutoModelFor…` class, with tokenizer, label names and a model card."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from lockstep.errors import InputError, LockstepError
from lockstep.model.network import Network
from lockstep.model.selection import task_of
from lockstep.report.terminal import score_table

PIPELINES = {"sequence": "text-classification", "token": "token-classification", "masked_lm": "fill-mask"}
MARK = "Fine-tuned with Lockstep"


def check_target(folder: Path) -> None:
    """Only an earlier export may be overwritten."""
    card = folder / "README.md"
    ours = card.is_file() and MARK.encode() in card.read_bytes()
    if folder.exists() and not ours and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"output: {folder} exists and is no earlier export. Choose another folder.")


@torch.no_grad()
def plain_model(network: Network, name: str) -> Any:
    task, head = network.tasks[name], network.head(name)
    changes: dict[str, Any] = {}
    if task.head != "masked_lm":
        labels = task.labels or ([name] if task.outputs == 1 else [f"LABEL_{i}" for i in range(task.outputs)])
        changes = {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
            "problem_type": task.problem_type,
        }
    model = head.auto_class.from_config(network.encoder.pretrained.configured(**changes), dtype=torch.float32)
    weights = {f"{model.base_model_prefix}.{key}": value for key, value in network.encoder.model.state_dict().items()}
    weights |= head.model.state_dict()
    if (scale := task.output_scale) != (1.0, 0.0):  # folded in, so that the logits are in the labels' units
        weight, bias = head.output_names()
        weights |= {weight: weights[weight] * scale[0], bias: weights[bias] * scale[0] + scale[1]}
    # Some classes build a pooler that they never read.
    unused = {key: value for key, value in model.state_dict().items() if ".pooler." in key and task.head != "sequence"}
    model.load_state_dict(unused | weights)
    return model.eval()


def export_task(network: Network, name: str, folder: Path, encoder: str, metrics: dict[str, Any]) -> None:
    task, model = network.tasks[name], plain_model(network, name)
    tokenizer = copy.deepcopy(task.tokenizer.pretrained)
    tokenizer.model_max_length = task.max_length
    own = {
        split: {key: values for key, values in metrics.get(split, {}).items() if task_of(key) == name}
        for split in ("val", "test")
    }
    environment = Environment(loader=PackageLoader("lockstep.model", "."), undefined=StrictUndefined, trim_blocks=True)
    environment.filters["text"] = lambda text: re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(str(text).split()))
    card = environment.get_template("model_card.md.jinja").render(
        mark=MARK,
        task=task,
        others=[other for other in network.tasks if other != name],
        encoder=Path(encoder).name if Path(encoder).is_absolute() else encoder,
        pipeline=PIPELINES.get(task.head),
        auto_class=network.head(name).auto_class.__name__,
        scores=score_table(own),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "README.md").write_text(card, encoding="utf-8")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    except OSError as error:
        raise LockstepError(f"Cannot write {folder}: {error.strerror}.") from None
