"""How the encoder's hidden states become a text's vector, and the options that an embedding task starts with."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lockstep.model.encoder import Encoder
from lockstep.model.heads import Head
from lockstep.model.model_files import own_settings_of
from lockstep.model.pretrained import Pretrained
from lockstep.storage.manifest import read_manifest
from lockstep.tasks.base import Task
from lockstep.tasks.spec import TaskSpec

VECTOR_OPTIONS = ("pooling", "normalize", "query_prefix", "passage_prefix", "similarity", "scale")


class PoolingHead(Head):
    """It has no weights. It pools and normalises as the task's options say, or else as the encoder's own files do."""

    def __init__(self, task: Task, encoder: Encoder) -> None:
        super().__init__(task, encoder)
        config = encoder.pretrained.config
        own, pooling = getattr(config, "sentence_pooling", None) or {}, getattr(task.options, "pooling", None)
        if own.get("unsupported") and not pooling:
            problem = f"the encoder has {own['unsupported'][0]}, which Lockstep cannot follow"
            raise task.error("options.pooling", f"{problem}. To train without it, set this key.")
        two_way = not self.causal or getattr(config, "is_causal", None) is False
        self.pooling = pooling or own.get("pooling") or ("mean" if two_way else "last")
        self.size = own_settings_of(config).get("truncate_dim")
        self.normalize = getattr(task.options, "normalize", None)
        if self.normalize is None:
            self.normalize = own.get("normalize", True)
        self.model, self.own, self.new = nn.Identity(), [], set()

    @property
    def auto_class(self) -> Any:
        return transformers.AutoModel

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        vectors = nn.functional.normalize(hidden) if self.normalize else hidden
        return vectors[:, : self.size]


def vector_options(name: str, spec: TaskSpec, pretrained: Pretrained, init_from: Path | None) -> dict[str, Any]:
    """A task that gives vectors starts as the model in `init_from` gave them, or else as the encoder does.

    The earlier model counts by its task of this name. If it has none, its other such tasks count where they agree.
    """
    saved = read_manifest(init_from)["tasks"] if init_from else {}
    alike = {other: task["decided"]["options"] for other, task in saved.items() if task["spec"]["kind"] == spec.kind}
    earlier = [alike[name]] if name in alike else list(alike.values())
    options = _own_options(pretrained.config)
    for key in VECTOR_OPTIONS:
        if earlier and all(key in each and each[key] == earlier[0][key] for each in earlier):
            options[key] = earlier[0][key]
    return options


def _own_options(config: Any) -> dict[str, Any]:
    """The encoder's prompts and similarity, as options of a task that gives vectors."""
    own = own_settings_of(config)
    prompts = own.get("prompts") or {}
    query = prompts.get("query")
    passage = prompts.get("document") or prompts.get("passage") or prompts.get("corpus")
    if not (query or passage):
        query = passage = prompts.get(own.get("default_prompt_name"))
    options = {"query_prefix": query, "passage_prefix": passage}
    if own.get("similarity_fn_name", "cosine") != "cosine":
        options["similarity"] = own["similarity_fn_name"]
        if not config.sentence_pooling.get("normalize"):
            options["scale"] = 1.0  # the default suits values from -1 to 1
    return {key: value for key, value in options.items() if value}
