"""Before there is a model, the pretrained encoder reads the rows, under a task that has no labels."""

import torch
from torch import Tensor, nn

from lockstep.data.deciding import decide
from lockstep.distributed.layout import Layout
from lockstep.doc import Doc
from lockstep.model.network import Network
from lockstep.model.pretrained import Pretrained
from lockstep.settings import Settings
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import Survey
from lockstep.tasks.sequence import SequenceTask


class Unlabelled(SequenceTask):
    """It reads its columns as a classifier would. It is never trained, and predicts nothing."""

    def head_layers(self, hidden_size: int) -> nn.Module:
        return nn.Identity()

    def target(self, doc: Doc) -> tuple[list[float], float]:
        raise NotImplementedError

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        return [Doc() for _ in logits]


def untrained_network(settings: Settings, layout: Layout) -> Network:
    """Its vector is that of sentence-transformers if the encoder is theirs, and otherwise the mean of the tokens."""
    ((name, spec),) = settings.tasks.items()
    pretrained = Pretrained(settings.model.encoder)
    decided = decide(name, settings, pretrained, None, None)
    decided.pooling = (getattr(pretrained.config, "sentence_pooling", None) or {}).get("pooling") or "mean"
    network = Network(pretrained, {name: Unlabelled(name, spec, Survey(), decided, pretrained.tokenizer)})
    network.to(layout.device, torch.float64 if settings.trainer.precision == "64-true" else None).encoder.pack()
    return network.eval()
