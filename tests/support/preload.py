"""Imported once by the process that test commands are forked from."""

from lockstep.terminal import set_up_messages

set_up_messages(0)

import pandas  # noqa: E402, F401 (or pyarrow imports it again in each loader worker)
import torch.utils.tensorboard  # noqa: E402, F401
import transformers.models.bert.modeling_bert  # noqa: E402, F401

import lockstep.training  # noqa: E402, F401
