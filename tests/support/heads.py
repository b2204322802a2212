"""Heads that users might write, most of them faulty on purpose."""

import numpy as np
import torch
from torch import nn


class Mlp(nn.Sequential):
    def __init__(self, hidden_size, outputs, width=8, dropout=0.0):
        super().__init__(nn.Linear(hidden_size, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, outputs))
        self.register_buffer("constant", torch.ones(1))


def lazy(hidden_size, outputs):
    return nn.LazyLinear(outputs)


def no_module(hidden_size, outputs):
    return torch.tanh


def batch_norm(hidden_size, outputs):
    return nn.Sequential(nn.BatchNorm1d(hidden_size), nn.Linear(hidden_size, outputs))


class Faulty(nn.Module):
    def __init__(self, hidden_size, outputs, fault):
        super().__init__()
        self.fault, self.classifier = fault, nn.Linear(hidden_size, outputs + (fault == "wide"))
        self.register_buffer("shift", torch.randn(hidden_size) * (fault == "random_buffer"))
        if fault == "numpy":
            nn.init.constant_(self.classifier.bias, np.random.default_rng().random())

    def forward(self, hidden):
        if self.fault == "counts" and self.training:
            self.shift += 1
        if self.fault == "centres":
            hidden = hidden - hidden.mean(0)
        if self.fault == "view":
            hidden = hidden.view(len(hidden), -1)
        if self.fault == "noise" and self.training:
            hidden = hidden + torch.randn_like(hidden)
        if self.fault == "centres_in_training" and self.training:
            hidden = hidden - hidden.mean(0)
        logits = self.classifier(hidden + self.shift)
        return logits.squeeze() if self.fault == "squeezes" else logits
