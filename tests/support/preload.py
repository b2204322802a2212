"""Imported once by the process that test commands are forked from. It does the work that each would repeat."""

# ruff: noqa: E402, F401
import gc
import os

from lockstep.terminal import set_up_messages

set_up_messages(0)

import matplotlib.backends.backend_svg
import matplotlib.figure
import pandas  # or pyarrow imports it again in each loader worker
import torch.utils.tensorboard
import transformers.models.bert.modeling_bert
from hydra.core.plugins import Plugins
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import lockstep.commands.cli
import lockstep.commands.train
import lockstep.training
import tests.support.commands
import tests.support.plugins

Plugins.instance()
get_checkpoint_conversion_mapping("bert")  # builds a table of all families

render = matplotlib.figure.Figure.savefig


def render_if_asked(figure, *args, **kwargs):
    """Every run plots its charts. Rendering them is a quarter of a tiny run, so that needs `RENDER_CHARTS=1`."""
    if os.environ.get("RENDER_CHARTS"):
        render(figure, *args, **kwargs)


matplotlib.figure.Figure.savefig = render_if_asked
gc.freeze()  # or each fork's first collection copies all of this memory
