"""Read and write the files in which sentence-transformers says how hidden states become one vector."""

import logging
from typing import Any

from lockstep.model.model_files import is_out_of_reach, optional_json

log = logging.getLogger(__name__)

MODEL_SETTINGS, ENCODER_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
KEPT_SETTINGS = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
# The names that sentence-transformers has for a pooling, in its newer and its older files.
MODES = {
    "first": ("cls", "cls_token"),
    "mean": ("mean", "mean_tokens"),
    "max": ("max", "max_tokens"),
    "last": ("lasttoken", "lasttoken"),
}


def own_pooling(name: str, config: Any) -> dict[str, Any] | None:
    """The `pooling` and `normalize` of the encoder `name`, and any `unsupported` parts. None for a plain encoder."""
    if not (modules := optional_json(name, "modules.json")):
        return _unknown_pooling(name, config)
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    pooler = (optional_json(name, f"{paths['Pooling']}/config.json") if "Pooling" in paths else None) or {}
    given = _mode_in(pooler)
    pooling = next((mode for mode, names in MODES.items() if given in names), None)
    unsupported = _other_modules([module["type"] for module in modules])
    if not pooling:
        unsupported.append(f"the pooling {given!r}")
    if pooler.get("include_prompt") is False:
        unsupported.append("a pooling that leaves out the prefix")
    return {"pooling": pooling, "normalize": "Normalize" in paths, "unsupported": unsupported}


def _unknown_pooling(name: str, config: Any) -> dict[str, Any] | None:
    """A model that was saved with no head is most often one for vectors, so its pooling must not be guessed."""
    has_no_head = any(each.endswith("Model") and "Head" not in each for each in config.architectures or ())
    if has_no_head and is_out_of_reach(name, "modules.json"):
        return {"unsupported": ["an unknown pooling (its modules.json is not cached, and the hub is out of reach)"]}
    return None


def _mode_in(pooler: dict[str, Any]) -> str:
    chosen = [key.removeprefix("pooling_mode_") for key, on in pooler.items() if "pooling_mode_" in key and on]
    return str(pooler.get("pooling_mode") or " and ".join(chosen))


def _other_modules(types: list[str]) -> list[str]:
    """In words, those of the modules with these import paths that Lockstep has no counterpart of."""
    found = []
    for path in types:
        if not path.startswith("sentence_transformers."):
            found.append(f"the module {path}")
        elif (kind := path.rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            found.append(f"a {kind} layer")
    return found


def gives_sentence_vectors(config: Any) -> bool:
    """Whether the encoder with this configuration came with the modules of sentence-transformers."""
    return "pooling" in (getattr(config, "sentence_pooling", None) or {})


def own_length(name: str) -> int | None:
    """The `max_seq_length` of the encoder `name`. Newer folders leave it to their tokenizer."""
    return (optional_json(name, ENCODER_SETTINGS) or {}).get("max_seq_length")


def own_settings(name: str) -> dict[str, Any]:
    """The `KEPT_SETTINGS` and `do_lower_case` of the encoder `name`, where it has them."""
    found: dict[str, Any] = {}
    for file, keys in ((MODEL_SETTINGS, KEPT_SETTINGS), (ENCODER_SETTINGS, ("do_lower_case",))):
        content = optional_json(name, file)
        if content is None and is_out_of_reach(name, file):
            log.warning(f"{file} of {name} is not cached and the hub is out of reach, so its settings are not used.")
        found |= {key: value for key, value in (content or {}).items() if key in keys and value}
    return found


def own_settings_of(config: Any) -> dict[str, Any]:
    """What `own_settings` found. An encoder's configuration holds it, so that a saved model keeps it."""
    return getattr(config, "sentence_settings", None) or {}


def own_options(config: Any) -> dict[str, Any]:
    """The encoder's prompts and similarity, as options of a task that gives vectors."""
    own = own_settings_of(config)
    prompts = own.get("prompts") or {}
    query = prompts.get("query")
    passage = prompts.get("document") or prompts.get("passage") or prompts.get("corpus")
    if not (query or passage):
        query = passage = prompts.get(own.get("default_prompt_name"))
    options = {"query_prefix": query, "passage_prefix": passage}
    if own.get("similarity_fn_name", "cosine") != "cosine":
        options["similarity"] = own["similarity_fn_name"]
        if not config.sentence_pooling.get("normalize"):
            options["scale"] = 1.0  # the default suits values from -1 to 1
    return {key: value for key, value in options.items() if value}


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
        ENCODER_SETTINGS: {"max_seq_length": max_length},
    }


def with_own_settings(files: dict[str, Any], config: Any) -> dict[str, Any]:
    """An export's `files`, with the settings of the encoder that its task has not replaced."""
    own, written = own_settings_of(config), files.get(MODEL_SETTINGS, {})
    settings = {key: own[key] for key in KEPT_SETTINGS if key in own} | written
    if any((own.get("prompts") or {}).values()):
        settings["prompts"] = own["prompts"] | written.get("prompts", {})
        settings["default_prompt_name"] = own.get("default_prompt_name")
    encoder = files[ENCODER_SETTINGS] | {"do_lower_case": bool(own.get("do_lower_case"))}
    return files | {MODEL_SETTINGS: settings, ENCODER_SETTINGS: encoder}
