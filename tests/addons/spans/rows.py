"""Generated texts with spans."""

from tests.support import corpus


def marked(text, *spans):
    """A row. Each span is the text that it covers, and its type."""
    return {"text": text, "label": [[text.index(part), text.index(part) + len(part), name] for part, name in spans]}


def record(rng, number):
    """Nested spans, crossing ones, and one with two types. Some texts fill several windows."""
    colour, place = corpus.COLOURS[number % 3], rng.choice(corpus.PLACES)
    before, after = (
        " ".join(rng.choices(["the", "a", "cats", "dog", "walking"], k=rng.randint(1, n))) for n in (14, 4)
    )
    spans = [(f"new {place}", "CITY"), (place, "NAME"), (f"{colour} new", "SHADE"), (place, "STOP")]
    return marked(f"{before} {colour} new {place} {after}", *spans) | {"colour": colour}
