"""Tiny random encoders of every supported family, built offline."""

import json

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForPreTraining, PreTrainedTokenizerFast

from tests.support.corpus import WORDS

SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
VOCABULARY = [*SPECIAL.values(), *WORDS, "##s", "##ing", "?"]
SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
FAMILIES = {
    "bert": SIZE,
    "roberta": SIZE | {"type_vocab_size": 1},
    "xlm-roberta": SIZE | {"type_vocab_size": 1},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "albert": SIZE | {"embedding_size": 8},
    "xlm": {"emb_dim": 16, "n_layers": 2, "n_heads": 2, "pad_index": 0},
    "xlnet": {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 32},
    "electra": SIZE | {"embedding_size": 8},
    "deberta-v2": SIZE | {"pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": SIZE | {"classifier_pooling": "mean", "local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "mpnet": SIZE,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "qwen3": SIZE | {"num_key_value_heads": 1, "head_dim": 8},
}
DECODERS = ("gpt2", "qwen3")  # as published, they have no padding token, and put no special tokens around a text
WITHOUT_MASKED_LM = ("xlnet", *DECODERS)


def tokenizer(family, lower=True):
    core = Tokenizer(models.WordPiece({token: i for i, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer(lowercase=lower)
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if family in DECODERS:
        names = {"model_input_names": ["input_ids", "attention_mask"], "eos_token": "[SEP]"}
        return PreTrainedTokenizerFast(tokenizer_object=core, **names)
    single, pair = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    if family == "xlnet":
        single, pair = "$A [SEP] [CLS]:2", "$A [SEP] $B:1 [SEP]:1 [CLS]:2"
    core.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", 2), ("[SEP]", 3)])
    types = ["token_type_ids"] if family in ("bert", "albert", "electra", "xlnet") else []
    return PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", *types, "attention_mask"], **SPECIAL
    )


def build(family, folder, auto_class=None, **changes):
    """`changes` are further keys of the configuration. A family outside `FAMILIES` gets those of Qwen3's size."""
    positions = {} if family == "xlnet" else {"max_position_embeddings": 48}
    ids = {"pad_token_id": None if family in DECODERS else 0, "bos_token_id": 2, "eos_token_id": 3}
    size = FAMILIES.get(family, FAMILIES["qwen3"])
    config = AutoConfig.for_model(family, vocab_size=len(VOCABULARY), **(ids | positions | size | changes))
    config.initializer_range = 0.2  # large enough that attention matters
    torch.manual_seed(0)
    auto_class = auto_class or (AutoModelForPreTraining if family == "bert" else AutoModel)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return folder


def with_sentence_modules(folder, pooling, normalize, size, length):
    """Make the encoder in `folder` a model of sentence-transformers, with this `max_seq_length`."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    modes = {"first": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}
    pooler = {f"pooling_mode_{name}": mode == pooling for mode, name in modes.items()}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": size, **pooler},
        "sentence_bert_config.json": {"max_seq_length": length},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder
