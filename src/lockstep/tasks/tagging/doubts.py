"""Signs that a file of tags was misread."""

from collections.abc import Iterator

from lockstep.tasks.base import Task
from lockstep.tasks.survey import ENOUGH_ROWS, Doubt, surveyed_rows

ONE_WORD, ENDLESS = 1.2, 1000  # mean words per sentence


def doubts_about_tags(task: Task) -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task.spec, task.survey), task.survey.counts
    words = sum(counts.values())
    if rows >= ENOUGH_ROWS and words < ONE_WORD * rows:
        remedy = f"If each row is one word, set {key}.group to the column that names its sentence"
        yield Doubt("sentences", f"nearly all {rows:,} sentences have one word. {remedy}.", grave=True)
    elif words > ENDLESS * rows:
        remedy = f"If the file does not mark their ends with blank lines, set {key}.group"
        yield Doubt("sentences", f"the sentences have {words // rows:,} words on average. {remedy}.")
    if all(label.lstrip("-").isdecimal() for label in task.labels):
        remedy = f"For entity F1, give their names in order, as in {key}.labels: [O, B-PER, I-PER]"
        yield Doubt("labels", f"the tags are numbers, so they are scored word by word. {remedy}.")
    if rows >= ENOUGH_ROWS and len(counts) == 1:
        yield Doubt("labels", f"every word has the tag {next(iter(counts))[:80]!r}. Check {key}.label.", grave=True)
    elif words >= 10 * ENOUGH_ROWS and len(counts) > words / 4:
        finding = f"{len(counts):,} tags on {words:,} words"
        yield Doubt("labels", f"{finding}. Check that {key}.label names the tags and not the words.", grave=True)
