"""Encoders with random weights and data of random words, for measuring speed with no network."""

import random
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
WORDS = [f"w{number}" for number in range(30_518)]  # with the special tokens, as many as BERT has
# Each GLUE task's header, rows, and the typical tokens of each of its texts.
GLUE = {
    "CoLA": (None, 8551, [9]),
    "MRPC": (["Quality", "#1 String", "#2 String"], 3668, [25, 25]),
    "RTE": (["label", "sentence1", "sentence2"], 2490, [48, 10]),
    "SST-2": (["label", "sentence"], 67349, [9]),
    "STS-B": (["score", "sentence1", "sentence2"], 5749, [11, 11]),
}


def word_tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*SPECIAL.values(), *WORDS])}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    core.post_processor = processors.TemplateProcessing(*templates, [("[CLS]", 2), ("[SEP]", 3)])
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **SPECIAL)


def encoder(folder: Path, family: str, tokenizer: Any, **sizes: int) -> Path:
    """Save a model of this family, in its default size unless `sizes` say otherwise."""
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def glue(folder: Path) -> Path:
    """A `glue_data` folder whose sets have GLUE's sizes, and roughly its lengths."""
    rng = random.Random(0)
    for name, (header, rows, lengths) in GLUE.items():
        lines = [header] if header else []
        for _ in range(rows):
            texts = [" ".join(rng.choices(WORDS, k=1 + int(size * rng.lognormvariate(0, 0.5)))) for size in lengths]
            label = str(rng.randrange(2))
            lines.append([label, *texts] if header else ["source", label, "", *texts])
        (folder / name).mkdir(parents=True)
        (folder / name / "train.tsv").write_text("".join("\t".join(line) + "\n" for line in lines))
    return folder
