"""Generated texts with entities and links."""

import re

from tests.support import corpus


def linked(text, entities, *links):
    """A row of doccano's. An entity is its first word, last word and type, and a link numbers two of `entities`."""
    words = [match.span() for match in re.finditer(r"\S+", text)]
    return {
        "text": text,
        "entities": [
            {"id": number, "start_offset": words[first][0], "end_offset": words[last][1], "label": name}
            for number, (first, last, name) in enumerate(entities)
        ],
        "relations": [{"from_id": head, "to_id": tail, "type": label} for head, tail, label in links],
    }


def record(rng, number):
    """The verb decides a link's type and direction. Some texts fill several windows."""
    colour, verb, at = corpus.COLOURS[number % 3], rng.choice(["near", "see", "is"]), rng.randint(0, 14)
    words = [*rng.choices(["the", "a", "olds"], k=at), colour, rng.choice(["cat", "dogs"]), verb, "new"]
    entities = [(at, at, "COLOUR"), (at + 1, at + 1, "ANIMAL"), (at + 3, at + 4, "PLACE")]
    links = {"near": [(1, 2, "near")], "see": [(2, 1, "sees")], "is": []}[verb]
    return linked(" ".join([*words, rng.choice(corpus.PLACES)]), entities, (0, 1, "of"), *links) | {"colour": colour}
