import json

import pytest

from tests.support.commands import ROOT

pytestmark = pytest.mark.notebooks

LAST_WORDS = {"quick_start": "prediction", "multi_gpu_mistakes": "Lockstep", "mixer_alone": "same batches: True"}


def code_of(path):
    return ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


def as_case(path):
    marks = [pytest.mark.download, pytest.mark.addon("predict")] if path.stem == "quick_start" else []
    return pytest.param(path, id=path.stem, marks=marks)


def run_notebook(path, folder):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=folder, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert LAST_WORDS[path.stem] in str(outputs[-1])


@pytest.mark.parametrize("path", [as_case(path) for path in sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_the_notebook_is_committed_with_its_outputs_and_runs(path, tmp_path):
    assert LAST_WORDS[path.stem] in str([cell.get("outputs") for cell in json.loads(path.read_text())["cells"]])
    run_notebook(path, tmp_path)
