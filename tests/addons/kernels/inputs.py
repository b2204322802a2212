"""Encoders and batches for the tests of the kernels."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from lockstep.addons.kernels.choosing import keyed
from lockstep.model.encoder import Encoder
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Example, Window
from tests.support import encoders


def random_batch(*lengths, seed=0):
    """Its tokens include the padding token, whose embedding gets no gradient."""
    generator = np.random.default_rng(seed)
    windows = [
        Window(generator.integers(len(encoders.VOCABULARY), size=n).tolist(), generator.integers(2, size=n).tolist())
        for n in lengths
    ]
    return keyed([Example.of([window]) for window in windows])


def packed(folder, dropout=None):
    encoder = Encoder(Pretrained(str(folder), dropout)).train()
    encoder.pack()
    return encoder


def bert(folder, **changes):
    """A tiny BERT with these changes to its configuration. Its biases and gains are random too."""
    sizes = encoders.SIZE | {"vocab_size": len(encoders.VOCABULARY), "initializer_range": 0.2} | changes
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model("bert", **sizes))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    encoders.tokenizer("bert").save_pretrained(folder)
    return folder
