"""Text in a script that the encoder's vocabulary lacks."""

import pytest
from transformers import AutoTokenizer

from lockstep.data.cache import Cache
from lockstep.data.checks import check_data, inspect_data
from lockstep.data.prepare import Preparer
from lockstep.errors import InputError
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.support import encoders
from tests.support.feeds import CASES
from tests.support.needs import with_addon

TINY = "google/bert_uncased_L-2_H-128_A-2"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("model", "share"), [(None, "100%"), pytest.param(TINY, "81%", marks=pytest.mark.download)])
def test_chinese_on_an_english_encoder_stops_training(tmp_path, streaming, model, share):
    english = Tokenizer(AutoTokenizer.from_pretrained(model) if model else encoders.tokenizer("bert"))
    preparer = Preparer(CASES / "unknown_script", Cache(tmp_path), 0)
    spec = TaskSpec(kind="classification", train="train.csv", streaming=streaming)
    with pytest.raises(InputError, match=rf"{share} of the tokens are \[UNK\].*Set model\.encoder.*accept_doubts"):
        check_data(preparer.splits({"t": preparer.task("t", spec, english, Decisions(48))}))


@pytest.mark.parametrize(("foreign", "levels"), [(10, []), (100, ["warning"]), (400, ["FAULT"])])
@pytest.mark.parametrize(
    "keys",
    [
        {"kind": "mlm"},
        {"text": ["other", "text"]},
        with_addon("search", {"kind": "embedding", "text": ["other", "text"]}),
    ],
)
def test_a_smaller_share_warns_wherever_in_the_file_it_is(prepare, task, keys, foreign, levels):
    texts = ["red cat " * 3] * (1000 - foreign) + ["кот " * 6] * foreign
    keys = task([{"other": "a", "text": text, "label": "xy"[i % 2]} for i, text in enumerate(texts)], val=None, **keys)
    verdicts = inspect_data(prepare(t=keys))
    assert [verdict.level for verdict in verdicts if verdict.subject == "t: tokens"] == levels
    check_data(prepare(t=keys | {"accept_doubts": True}))
