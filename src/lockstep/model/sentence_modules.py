"""Read and write the files in which sentence-transformers says how hidden states become one vector."""

from pathlib import Path
from typing import Any

from lockstep.files import read_json
from lockstep.model.transformers_internals import optional_file

# The names that sentence-transformers has for a pooling, in its newer and its older files.
MODES = {
    "first": ("cls", "cls_token"),
    "mean": ("mean", "mean_tokens"),
    "max": ("max", "max_tokens"),
    "last": ("lasttoken", "lasttoken"),
}


def own_pooling(name: str) -> dict[str, Any] | None:
    """The `pooling` and `normalize` of the encoder `name`, and any `unsupported` parts. None for a plain encoder."""
    if not (modules := _json(name, "modules.json")):
        return None
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    config = (_json(name, f"{paths['Pooling']}/config.json") if "Pooling" in paths else None) or {}
    chosen = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    given = str(config.get("pooling_mode") or " and ".join(chosen))
    pooling = next((mode for mode, names in MODES.items() if given in names), None)
    unsupported = [f"a {kind} layer" for kind in paths if kind not in ("Transformer", "Pooling", "Normalize")]
    if not pooling:
        unsupported.append(f"the pooling {given!r}")
    if config.get("include_prompt") is False:
        unsupported.append("a pooling that leaves out the prefix")
    return {"pooling": pooling, "normalize": "Normalize" in paths, "unsupported": unsupported}


def module_files(pooling: str, normalize: bool, hidden_size: int, max_length: int) -> dict[str, Any]:
    """The JSON files, by name, that `SentenceTransformer` needs beside an encoder and its tokenizer."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if normalize:
        paths["Normalize"] = "2_Normalize"
    modes = {f"pooling_mode_{older}": mode == pooling for mode, (_, older) in MODES.items()}
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": hidden_size, **modes},
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
    }


def _json(name: str, file: str) -> Any:
    path = optional_file(name, file)
    return read_json(Path(path)) if path else None
