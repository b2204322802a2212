"""The encoder's tokenizer, in two steps: texts to ids, and special tokens around a window of those ids."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from lockstep.tasks.batch import Window


class Tokenizer:
    """Wraps `pretrained`, a tokenizer of `transformers`."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self._templates = {1: self._template("a"), 2: self._template("a", "a")}

    def _template(self, *texts: str) -> list[tuple[list[int] | None, list[int]]]:
        """Runs of (special ids, their types), with (None, [type]) where a text goes."""
        probe = self.pretrained(*texts, return_special_tokens_mask=True, return_token_type_ids=True)
        # A decoder's tokenizer puts nothing between two texts, so only their numbers tell them apart.
        specials = probe["special_tokens_mask"]
        numbers = probe.sequence_ids() if probe.is_fast else [0] * len(specials)
        tokens = zip(specials, numbers, probe["input_ids"], probe["token_type_ids"], strict=True)
        template: list[tuple[list[int] | None, list[int]]] = []
        for (special, _), run in groupby(tokens, key=lambda token: token[:2]):
            *_, ids, types = map(list, zip(*run, strict=True))
            template.append((ids, types) if special else (None, types[:1]))
        return template

    @property
    def unknown(self) -> int:
        """The id that stands for a word with no tokens."""
        return self.pretrained.pad_token_id if self.pretrained.unk_token_id is None else self.pretrained.unk_token_id

    def special_tokens(self, texts: int) -> int:
        """How many special tokens go around one text, or two."""
        return sum(len(ids or ()) for ids, _ in self._templates[texts])

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, whole and with no special tokens."""
        if not texts:
            return []
        plain = {"return_attention_mask": False, "return_token_type_ids": False}
        return self.pretrained(list(texts), add_special_tokens=False, verbose=False, **plain)["input_ids"]

    def plain_pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """As `pieces`, but what spells a special token is read as text, with a space after its first character."""
        special = re.compile("|".join(map(re.escape, self.pretrained.all_special_tokens)))
        return self.pieces([special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text) for text in texts])

    @property
    def separator(self) -> list[int]:
        """What stands between two columns: a special token if there is one for that, so that no cell can spell it."""
        token = self.pretrained.sep_token or self.pretrained.eos_token
        return [self.pretrained.convert_tokens_to_ids(token)] if token else self.pieces(["\n"])[0]

    def window(self, *texts: Sequence[int], picks: Sequence[int] = ()) -> Window:
        """Put special tokens around one or two texts' ids. `picks` are positions in the last text."""
        ids: list[int] = []
        types: list[int] = []
        remaining, start = iter(texts), 0
        for special, kinds in self._templates[len(texts)]:
            if special is None:
                text, start = next(remaining), len(ids)
                ids += text
                types += kinds * len(text)
            else:
                ids += special
                types += kinds
        if not ids:  # an empty text, and no special tokens
            ids, types = [self.pretrained.pad_token_id], [0]
        return Window(ids, types, [start + pick for pick in picks])

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes the ids."""
        if self.pretrained.is_fast:
            rules = json.loads(self.pretrained.backend_tokenizer.to_str())
            rules.update(truncation=None, padding=None)  # left over from the last call
        else:
            flags = {k: v for k, v in self.pretrained.init_kwargs.items() if isinstance(v, bool)}
            rules = [type(self.pretrained).__name__, self.pretrained.get_vocab(), flags]
        content = json.dumps([rules, self._templates], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]
