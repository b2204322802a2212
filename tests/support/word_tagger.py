"""The template's tagger as it is without the add-ons, whether they are there or not."""

from lockstep.readers.tags import TagReader
from lockstep.tasks.tagging import Tagging


def unextended(cls):
    return next(base for base in reversed(cls.__mro__) if base.__qualname__ == cls.__qualname__)


class WordTagger(unextended(Tagging)):
    reader = unextended(TagReader)


WORD_TAGGER = f"{__name__}.WordTagger"
