"""How the model card's code cuts a text into the words that the tagger learnt."""

from lockstep.addons.export.tagger import WordsInCard
from lockstep.addons.raw_text.punctuation import TOKEN
from lockstep.addons.raw_text.tagging import RawTextTagging
from lockstep.addons.raw_text.words import WORD
from lockstep.tasks.labels import surveyed_rows
from lockstep.tasks.tag_schemes import NOISE


def words_in_card(task: RawTextTagging) -> WordsInCard:
    is_unspaced = task.statistics.unspaced > NOISE * surveyed_rows(task.spec, task.survey)
    cuts_inside_runs = bool(task.cutter.pattern) or is_unspaced
    if task.raw_text:
        lines = [f'words = regex.findall(r"{WORD}", text)']
    elif cuts_inside_runs:
        lines = [f"words = regex.findall(r'''{TOKEN.pattern}''', text, regex.VERBOSE)"]
    else:
        return WordsInCard()
    if pattern := task.cutter.pattern:
        lines.append(f'words = [part for word in words for part in regex.split(r"{pattern}", word) if part]')
    return WordsInCard(lines, ["regex"], cuts_inside_runs)
