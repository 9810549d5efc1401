"""Each notebook is committed with its outputs, runs, and still gives the same headlines."""

import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
NOTEBOOKS = [
    pytest.param(
        path, id=path.stem, marks=[pytest.mark.pretrained] if "from_pretrained" in path.read_text("utf-8") else []
    )
    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
]


def headlines(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    lines = [out.data["text/plain"].splitlines()[0] for out in outputs if "image/svg+xml" in out.get("data", ())]
    return [re.sub(r"[\d.]+%", "", line) for line in lines]  # an error depends on the CPU's kernels


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    committed = headlines(notebook)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert committed and headlines(notebook) == committed
