"""Keep passwords, tokens and keys out of the settings, and so out of all that is written or printed.

A logger, a callback or a feature may be given a secret. It moves to an environment variable, which ranks and jobs
inherit, and the settings hold that variable's name.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from lockstep.errors import InputError

SECTIONS = ("loggers", "callbacks", "features")  # the settings that may hold a secret
PREFIX = "LOCKSTEP_SECRET_"

_NAME = r"api_?key|(?:access|private|secret)_?key|(?:access|api|auth|hf)_?token|passw(?:or)?d|secret"
# These may mean something else, so they are concealed but never refused. A tokenizer's special tokens are no secret.
_LIKELY_NAME = (
    rf"{_NAME}|(?<!bos_|eos_|unk_|sep_|pad_|cls_)(?<!mask_)token|(?<!_)key|auth(?:orization)?|credentials?"
    r"|webhook(?:_url)?"
)
# What stands before the secret part of an address, and that part. A path has only one slash after the scheme.
_IN_ADDRESS = re.compile(
    r"(\b\w\w+:/+[^\s/:]*:(?!\d+/))\S+(?=@)"
    r"|(\bhttps?:/+)[^\s/:]+(?=@)"
    rf"|(\b\w\w+:/\S*?[?&;][\w-]*?(?:{_LIKELY_NAME}|pwd|sig|signature)=)[^\s&;]+",
    re.IGNORECASE,
)
_VARIABLE = re.compile(rf"(^|_)({_NAME}|token)$", re.IGNORECASE)
_NO_WORD = re.compile(r"^(?=.*\d)(?=.*\D).{8}|.{20}")
_OWN_KEYS = re.compile(r"(optim|mixing|tasks\.[^.]+\.(options|head)|hydra)\.")  # below these, users name the keys
_INTERPOLATION = re.compile(r"\$\{[\w.]+(:.*)?\}")


def is_secret(key: str, value: Any) -> bool:
    """Whether the value of this dotted key is a secret, or an address with one."""
    if not isinstance(value, str):
        return type(value) is int and _ends_in(_NAME, key)
    is_reference = value.startswith(f"${PREFIX}") or _INTERPOLATION.search(value)
    holds_one = _IN_ADDRESS.search(value) or any(secret in value for secret in _in_environment())
    return bool(value and not is_reference and (holds_one or _ends_in(_LIKELY_NAME, key)))


def concealed(key: str, tree: Any) -> Any:
    """`tree`, the value of `key`, with its secrets moved to the environment."""

    def conceal(key: str, value: Any) -> Any:
        if not is_secret(key, value):
            return value
        variable = PREFIX + re.sub(r"\W", "_", key).upper()
        os.environ[variable] = str(value)
        return f"${variable}"

    return _each_value(key, tree, conceal)


def revealed(key: str, tree: Any) -> Any:
    """What `concealed` was given."""

    def reveal(key: str, value: Any) -> Any:
        if not (isinstance(value, str) and value.startswith(f"${PREFIX}")):
            return value
        if value[1:] not in os.environ:
            raise InputError(f"{key} is a secret, which was not saved. Give it again, or set {value[1:]}.")
        return os.environ[value[1:]]

    return _each_value(key, tree, reveal)


def refuse_secrets(settings: Mapping[str, Any]) -> None:
    """The settings outside `SECTIONS` are saved as they are, so they may hold no secret."""

    def refuse(key: str, value: Any) -> None:
        if not isinstance(value, str) or not value or _INTERPOLATION.search(value):
            return
        is_named = _OWN_KEYS.match(key) and _ends_in(_NAME, key)
        if is_named or _IN_ADDRESS.search(value) or value in _in_environment():
            raise InputError(
                f"{key} holds a password or a key, which would be saved with the run. "
                "Leave it out, and let the code that needs it read an environment variable."
            )

    for key, tree in settings.items():
        _each_value(key, tree, refuse)


def masked(message: str) -> str:
    """`message` without the secrets in the environment, and without the password of any address."""
    message = _IN_ADDRESS.sub(lambda found: f"{found[found.lastindex or 0]}***", message)
    for secret in _in_environment(concealed_too=True):
        message = message.replace(secret, "***")
    return message


def masked_yaml(text: str) -> str:
    """As `masked`, for a config that has not been through `concealed`."""
    return masked(re.sub(rf"(?mi)^( *(?:- )?(?:\w+[_-])?(?:{_LIKELY_NAME}): )(?!null$|\$).+", r"\1'***'", text))


def _in_environment(concealed_too: bool = False) -> list[str]:
    """The keys and tokens there. A value that could be a word, such as a test server's `password`, is left out."""
    names = [name for name in os.environ if (concealed_too if name.startswith(PREFIX) else _VARIABLE.search(name))]
    return [os.environ[name] for name in names if _NO_WORD.search(os.environ[name])]


def _ends_in(names: str, key: str) -> bool:
    return bool(re.search(rf"(?i)[._-](?:{names})(\.\d+)*$", key))


def _each_value(key: str, tree: Any, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {name: _each_value(f"{key}.{name}", each, change) for name, each in tree.items()}
    if isinstance(tree, list):
        return [_each_value(f"{key}.{number}", each, change) for number, each in enumerate(tree)]
    return change(key, tree)
