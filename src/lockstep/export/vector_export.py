"""An embedding task as a folder that `SentenceTransformer` loads."""

from pathlib import Path
from typing import Any

from lockstep.files import write_json
from lockstep.model.heads import PoolingHead
from lockstep.model.pooling import MODES
from lockstep.tasks.base import Task


def write_modules(task: Task, head: PoolingHead, hidden_size: int, folder: Path) -> None:
    """Add the files that sentence-transformers needs to a folder with the encoder and the tokenizer."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if head.normalize else {})
    pooling = {f"pooling_mode_{older}": mode == head.pooling for mode, (_, older) in MODES.items()}
    prompts = {"query": task.options["query_prefix"], "document": task.options["passage_prefix"]}
    files: dict[str, Any] = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": hidden_size, **pooling},
        "sentence_bert_config.json": {"max_seq_length": task.max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {
            "prompts": prompts,
            "default_prompt_name": "query" if prompts["query"] else None,
            "similarity_fn_name": "cosine",
        },
    }
    for name, content in files.items():
        write_json(folder / name, content)
