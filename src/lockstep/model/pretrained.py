"""A pretrained encoder's configuration and tokenizer, from the hub or a folder."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import logging as transformers_logging

from lockstep.errors import InputError
from lockstep.files import read_json
from lockstep.model.sentence_modules import own_pooling
from lockstep.model.transformers_internals import forget_hub_kernels
from lockstep.settings import HIDDEN
from lockstep.tasks.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 128
JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
# Families whose first position is the padding id + 1.
OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet"}


class Pretrained:
    """With `weights=False`, models are built with random weights, for a saved model to fill."""

    def __init__(self, name: str, dropout: float | str | None = None, weights: bool = True) -> None:
        self.name, self.weights = name, weights
        with self._loading():
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if weights:  # a saved model has it in its config
                self.config.sentence_pooling = own_pooling(name)
        if self.config.is_encoder_decoder or len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise InputError(f"model.encoder: {name!r} is not a BERT-like or GPT-like model with its tokenizer files.")
        forget_hub_kernels(self.config)
        # Decoders come with no padding token. An export needs one, to find each text's last token in a batch.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        if getattr(self.config, "pad_token_id", None) is None:
            self.config.pad_token_id = tokenizer.pad_token_id
        self.tokenizer = Tokenizer(tokenizer)
        self._stored_tokens = getattr(self.config, "vocab_size", None)
        needed = max(tokenizer.get_vocab().values()) + 1
        if weights and self._stored_tokens and needed > self._stored_tokens:
            log.info(
                f"The embeddings of {name} grow by {needed - self._stored_tokens}, for its tokenizer's added tokens."
            )
            self.config.vocab_size = needed
        if dropout is not None:
            self.set_dropout(dropout)

    def set_dropout(self, dropout: float | str) -> None:
        """One value for every dropout, or `HIDDEN`. Earlier copies of this object are left as they are."""
        # The token heads of decoders use 0.1 unless `classifier_dropout` is set.
        values = {"classifier_dropout": None} | self.config.to_dict()
        keys = [key for key, value in values.items() if re.search("dropout|_pdrop$", key) and type(value) is not bool]
        if dropout == HIDDEN:  # `FamilyHead` reads `head_dropout`, since the families' own keys for it differ
            keys, dropout = ["head_dropout", *(key for key in keys if re.search("attention|attn", key))], 0.0
        self.config = self.configured(**dict.fromkeys(keys, dropout))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        # transformers would list each weight that a head does not use as unexpected.
        verbosity = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()
        try:
            yield
        except Exception as error:  # the hub, the file system and each file format have their own
            for file in (Path(self.name, name) for name in JSON_FILES if Path(self.name, name).is_file()):
                read_json(file)  # its message names the file, and transformers' often does not
            reason = str(error).strip().partition("\n")[0][:200]
            if not Path(self.name).is_dir():
                reason = f"it is no folder, and the hub did not give it ({reason})"
            raise InputError(f"model.encoder: cannot load {self.name!r}: {reason}") from None
        finally:
            transformers_logging.set_verbosity(verbosity)

    @property
    def first_position(self) -> int:
        return self.config.pad_token_id + 1 if self.config.model_type in OFFSET_POSITIONS else 0

    def max_length(self, wanted: int | None, key: str) -> int:
        """Check a length against the model's own limit; tokenizers often claim a wrong one."""
        positions = getattr(self.config, "max_position_embeddings", -1)
        limit = positions - self.first_position if positions > 0 else None
        if wanted and limit and wanted > limit:
            raise InputError(f"{key} is {wanted}, and {self.name} takes at most {limit} tokens.")
        return wanted or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)

    def build(self, auto_class: Any, **changes: Any) -> tuple[Any, set[str]]:
        """A float32 model, and the names of its parameters that are not pretrained."""
        config = self.configured(**changes)
        if not self.weights:
            with self._loading():
                model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
            return model, {name for name, _ in model.named_parameters()}
        if grows := getattr(config, "vocab_size", None) != self._stored_tokens:
            config.vocab_size = self._stored_tokens
        with self._loading():
            model, found = auto_class.from_pretrained(
                self.name,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
                use_kernels=False,  # or on a GPU, transformers downloads binaries to replace some layers
            )
        if grows:
            _grow_embeddings(model, self.config.vocab_size)
        return model, {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}

    def configured(self, **changes: Any) -> Any:
        config = copy.deepcopy(self.config)
        config.update(changes)
        return config


@torch.no_grad()
def _grow_embeddings(model: Any, tokens: int) -> None:
    """Each new token starts as the mean of the others, which is the same on every rank."""
    stored = model.config.vocab_size
    model.resize_token_embeddings(tokens, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        layer.weight[stored:] = layer.weight[:stored].double().mean(0)
