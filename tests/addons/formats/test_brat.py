"""brat's folders of `.txt` and `.ann` files."""

import shutil

import pytest

from lockstep.addons.formats.brat import EMPTY_FILE, IN_PARTS
from lockstep.data.prepare import unlabelled_docs
from lockstep.errors import InputError
from tests.readers.reading import reader_of
from tests.support.feeds import CASES

pytestmark = pytest.mark.addon("relations")

TEXT = "Oslo\nOslo\n\nSony and Sonic\nmerged in Oslo."
ANN = """T1\tORG 11 15\tSony
T2\tORG 20 25\tSonic
T3\tMerge 26 32\tmerged
T4\tLOC 36 40\tOslo
T5\tLOC 5 9\tOslo
E1\tMerge:T3 Org1:T1 Org2:T2
R1\tIn Arg1:E1 Arg2:T4\t
*\tSame T4 T5
A1\tNegated E1
M2\tConfidence E1 High
N1\tReference T1 Wikipedia:26989\tSony
#1\tAnnotatorNotes T1\tT9 is not an entity
"""


def read(folder, kind="relations", at=".", **keys):
    reader = reader_of(kind, **keys)
    return list(reader.read(reader.locate(at, folder)))


def write(folder, **files):
    for name, content in files.items():
        (folder / name.replace("_", ".")).write_bytes(content.encode())


def entities(doc):
    return [(doc.text[span.start : span.end], span.label) for span in doc.spans]


def links(doc):
    return [(link.head.start, link.label, link.tail.start) for link in doc.links]


@pytest.mark.parametrize("kind", ["spans", "tagging", "relations"])
@pytest.mark.parametrize("keys", [{}, {"format": "brat"}, {"format": "brat", "train": "corpus/*.txt"}])
def test_the_case_has_21_texts_with_61_spans(case, kind, keys):
    docs = {doc.meta.file: doc for feed in case("brat_folder", kind=kind, **keys) for doc in feed.docs}
    assert (len(docs), sum(len(doc.spans) for doc in docs.values())) == (21, 61)
    assert entities(docs[max(docs)]) == [("Amber\nFreight", "ORG")]
    assert not any(doc.meta.remarks for doc in docs.values())
    assert sum(len(doc.links or ()) for doc in docs.values()) == (12 if kind == "relations" else 0)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(("saved", "counted"), [("\n", "\n"), ("\r\n", "\n"), ("\r\n", "\r\n"), ("\n", "\r\n")])
def test_every_sort_of_line_with_any_line_ends(tmp_path, mark, saved, counted):
    lines = ANN.splitlines()
    for number, line in enumerate(lines[:5]):
        name, (label, *edges), quoted = (cell.split() if " " in cell else cell for cell in line.split("\t"))
        start, end = (len(mark + TEXT[: int(edge)].replace("\n", counted)) for edge in edges)
        lines[number] = f"{name}\t{label} {start} {end}\t{quoted}"
    write(tmp_path, a_txt=mark + TEXT.replace("\n", saved), a_ann=mark + saved.join(lines), annotation_conf="[x]")
    (doc,) = read(tmp_path)
    assert (doc.text, doc.meta.remarks) == (TEXT, ())
    assert [span.start for span in doc.spans] == [5, 11, 20, 26, 36]
    assert links(doc) == [(5, "Same", 36), (26, "Org", 11), (26, "Org", 20), (26, "In", 36), (36, "Same", 5)]


def test_an_entity_in_parts_becomes_one_span_and_is_counted(tmp_path):
    write(tmp_path, a_txt="North and South America", a_ann="T1\tLOC 0 5;16 23\tNorth America\n")
    (doc,) = read(tmp_path, "spans")
    assert (entities(doc), doc.meta.remarks) == ([("North and South America", "LOC")], (IN_PARTS,))


def test_a_text_with_no_ann_file_is_unlabelled_and_one_with_an_empty_file_has_nothing(tmp_path):
    write(tmp_path, a_TXT=TEXT, a_ANN=ANN, b_txt="Oslo", c_txt="Oslo", c_ann="")
    for kind in ("spans", "relations"):
        found = [(doc.meta.labelled, doc.meta.remarks) for doc in read(tmp_path, kind)]
        assert found == [(True, ()), (False, ()), (True, (EMPTY_FILE,))]
        assert [doc.meta.labelled for doc in read(tmp_path, kind, skip_labels=["[]"])] == [True, False, False]


def test_an_edit_to_an_ann_file_is_noticed_and_folders_may_be_nested(prepare, tmp_path):
    shutil.copytree(CASES / "brat_folder" / "corpus", inner := tmp_path / "all" / "news")
    keys = {"kind": "spans", "train": "all/news/*.txt", "format": "brat"}
    assert "X" not in prepare(**keys)["train"]["t"].task.labels
    write(inner, n20_ann="T1\tX 0 5\tStaff")
    assert "X" in prepare(**keys)["train"]["t"].task.labels
    task = prepare(kind="spans", train="all", val=0.2, split_by="file")["train"]["t"].task
    docs = list(unlabelled_docs(task, "all", tmp_path, keep=["folder", "file"]))
    assert len(docs) == 21 and docs[-1].meta.columns == {"folder": "news", "file": "n20"}


@pytest.mark.parametrize(
    ("files", "kind", "message"),
    [
        ({"a_ann": "T1\tORG 11 15\tSony\nT2\tORG eleven"}, "spans", r"a\.ann, line 2: expected an annotation"),
        ({"b_ann": ANN}, "spans", r"b\.ann has no text beside it: b\.txt is missing"),
        ({"b_csv": "text\na"}, "spans", r"b\.csv is not in brat's format"),
        ({}, "classification", "has entities and links. Set `kind: spans`"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, files, kind, message):
    write(tmp_path, **{"a_txt": TEXT, "a_ann": ANN} | files)
    with pytest.raises(InputError, match=message):
        read(tmp_path, kind)
