"""A pretrained encoder's configuration and tokenizer, from the hub or a folder."""

import copy
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import normalizers
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import LARGE_INTEGER
from transformers.utils import logging as transformers_logging

from lockstep import registry
from lockstep.errors import InputError
from lockstep.files import read_json
from lockstep.internals import forget_hub_kernels
from lockstep.model.model_files import load_model, optional_json, own_length, own_pooling, own_settings, own_settings_of
from lockstep.settings import HIDDEN, MICRO_BATCH_TOKENS
from lockstep.tasks.tokenizer import Tokenizer

log = logging.getLogger(__name__)

UNLIMITED_LENGTH = 512  # the default `max_length` of an encoder that has no limit
JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
# Families whose first position is the padding id + 1.
OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xlm-roberta-xl"}
# Families that began with code of their own, which `transformers` has taken over. Their configs still name it.
ADOPTED_FAMILIES = {"eurobert", "nomic_bert", "jina_embeddings_v3", "falcon", "phi3"}


class Pretrained:
    """The encoder `name`. It never runs code that came with it.

    Args:
        name: On the hub, or a folder. It may be a PEFT adapter.
        dropout: See `set_dropout`.
        weights: If False, models are built with random weights, for a saved model to fill.
        begun_with: The `config.json` that a resumed run began with. It keeps the settings of sentence-transformers
            that it took then.
    """

    def __init__(
        self,
        name: str,
        dropout: float | str | None = None,
        weights: bool = True,
        begun_with: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.weights = name, weights
        with self._loading():
            tokenizer = self._read_files(begun_with)
        if own_settings_of(self.config).get("do_lower_case"):
            tokenizer = _lower_casing(tokenizer)
        if self.config.is_encoder_decoder or len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise InputError(f"model.encoder: {name!r} is not a BERT-like or GPT-like model with its tokenizer files.")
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

    def _read_files(self, begun_with: Mapping[str, Any] | None) -> Any:
        """Find the adapter and the configuration. Returns the tokenizer."""
        self._adapter: Any = None
        if self.weights and (adapter := optional_json(self.name, "adapter_config.json")):
            if not (openers := registry.all_of("encoders", "adapter")):
                raise InputError(f"model.encoder: {self.name} is a PEFT adapter, and no add-on here opens one.")
            self._adapter = openers[0](self.name, adapter)
        if self.weights and begun_with is None:
            self._refuse_own_code()
        self.config = AutoConfig.from_pretrained(self._source_of("config.json"), trust_remote_code=False)
        forget_hub_kernels(self.config)
        tokenizer = AutoTokenizer.from_pretrained(self._source_of("tokenizer_config.json"), trust_remote_code=False)
        if self._adapter:
            model, _ = self._adapter.merged(copy.deepcopy(self.config))
            self.config.update({"architectures": [type(model).__name__], "num_labels": model.config.num_labels})
        if self.weights:  # a saved model has them in its config
            self._read_sentence_files(tokenizer, begun_with)
        return tokenizer

    def _source_of(self, file: str) -> str:
        return self._adapter.source_of(file) if self._adapter else self.name

    def _refuse_own_code(self) -> None:
        """`transformers` would take the stock class of the family instead, which is another model."""
        files = ("config.json", "tokenizer_config.json")
        contents = {file: optional_json(self._source_of(file), file) or {} for file in files}
        for file, content in contents.items():
            if content.get("auto_map") and contents["config.json"].get("model_type") not in ADOPTED_FAMILIES:
                raise InputError(
                    f"model.encoder: {self._source_of(file)} needs code of its own (`auto_map` in {file}), "
                    "which Lockstep never runs. Choose another encoder. "
                    "If the stock class is the same model, remove that key from a copy."
                )

    def _read_sentence_files(self, tokenizer: Any, begun_with: Mapping[str, Any] | None) -> None:
        source = self._source_of("modules.json")
        self.config.sentence_pooling = own_pooling(source, self.config)
        has_modules = "pooling" in (self.config.sentence_pooling or {})
        if begun_with is None:
            self.config.sentence_settings = own_settings(source) if has_modules else {}
        else:
            self.config.sentence_settings = begun_with.get("sentence_settings") or {}
        if has_modules:
            tokenizer.model_max_length = own_length(source) or tokenizer.model_max_length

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
        except InputError:
            raise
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

    @property
    def positions(self) -> int | None:
        """The most tokens that the model can take, if it has a limit. Its tokenizer may claim another."""
        stored = getattr(self.config, "max_position_embeddings", -1)
        return stored - self.first_position if stored > 0 else None

    def default_length(self, for_vectors: bool) -> int:
        """The lower of the model's limit and its tokenizer's, and at most the default token budget.

        The budget cannot part a window. It does not bind a sentence-transformers model that is used `for_vectors`,
        which must be those of that library.
        """
        claimed = self.tokenizer.pretrained.model_max_length
        limits = [limit for limit in (self.positions, claimed) if limit and 0 < limit < LARGE_INTEGER]
        limit = int(min(limits, default=UNLIMITED_LENGTH))
        if for_vectors and getattr(self.config, "sentence_pooling", None):
            return limit
        return min(limit, MICRO_BATCH_TOKENS)

    def position_ids(self, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The position of each token in the rows of `ids`, from its place in its window.

        Families whose positions start after the padding id do not count a padding token, even inside a text.
        """
        if not self.first_position:
            return places
        is_padding = ids == self.config.pad_token_id
        before = np.cumsum(is_padding, -1) - is_padding
        skipped = before - np.take_along_axis(before, np.arange(ids.shape[-1]) - places, -1)
        return np.where(is_padding, self.config.pad_token_id, places - skipped + self.first_position)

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
            if self._adapter:
                with torch.device("meta"):  # only a model's own class takes weights from memory
                    own_class = type(auto_class.from_config(config, trust_remote_code=False))
                _, merged = self._adapter.merged(self.configured(vocab_size=self._stored_tokens))
                model, random = load_model(own_class, None, config, merged)
            else:
                model, random = load_model(auto_class, self.name, config)
        if auto_class is AutoModel and getattr(config, "is_causal", None) is False and not _looks_ahead(model):
            raise InputError(
                f"model.encoder: {self.name} has is_causal=false, which the {config.model_type} family ignores, "
                "so it would be another model. Choose another encoder."
            )
        if grows:
            _grow_embeddings(model, self.config.vocab_size)
        return model, random

    def configured(self, **changes: Any) -> Any:
        config = copy.deepcopy(self.config)
        config.update(changes)
        return config


def _lower_casing(tokenizer: Any) -> Any:
    """`tokenizer`, lower-casing its input. It gets the generic class, as a family's own forgets that when saved."""
    backend = tokenizer.backend_tokenizer
    steps = [backend.normalizer] if backend.normalizer else []
    if steps and "A" not in backend.normalizer.normalize_str("A"):
        return tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    keys = ("model_max_length", "model_input_names", "padding_side", "truncation_side")
    kept = {key: getattr(tokenizer, key) for key in keys}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **kept)


@torch.no_grad()
def _looks_ahead(model: Any) -> bool:
    """Whether the first token's hidden state depends on the next token."""
    ids = torch.tensor([[5, 6], [5, 7]])
    first, second = model(input_ids=ids, attention_mask=torch.ones_like(ids))[0][:, 0]
    return not torch.allclose(first, second, rtol=1e-5, atol=1e-6)


@torch.no_grad()
def _grow_embeddings(model: Any, tokens: int) -> None:
    """Each new token starts as the mean of the others, which is the same on every rank."""
    stored = model.config.vocab_size
    model.resize_token_embeddings(tokens, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        layer.weight[stored:] = layer.weight[:stored].double().mean(0)
