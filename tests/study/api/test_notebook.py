"""Executes the example notebook in a real kernel."""

import json
import os
import tempfile
from pathlib import Path

import nbformat
import pandas as pd
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[3]


def test_example_notebook_displays_progress_tables_and_figure(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "examples" / "notebook.ipynb", as_version=4)
    imports_code = "import sys; print(sys.modules.keys() & {'ray', 'torch', 'matplotlib.pyplot'})"
    notebook.cells.append(nbformat.v4.new_code_cell(imports_code, id="imports"))
    updates = []

    class RecordingClient(NotebookClient):
        def process_message(self, message, cell, cell_index):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, cell, cell_index)

    with tempfile.TemporaryDirectory() as socket_directory:  # a socket's path is limited to 107 bytes
        manager = AsyncKernelManager(transport="ipc", ip=f"{socket_directory}/kernel")
        RecordingClient(notebook, manager, timeout=600).execute(
            cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, cleanup_kc=True
        )
    outputs = {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}

    (progress,) = outputs["run"]
    assert progress.data["text/plain"].startswith("Finished: 4 of 4 runs\nfonts → handwriting")
    assert '<progress value="4" max="4">' in progress.data["text/html"]
    assert any(update.startswith("0 of 4 runs") for update in updates)
    assert "\\u001b" not in json.dumps([outputs, updates])

    scores = pd.read_csv(tmp_path / "results" / "notebook" / "runs.csv").groupby("batch_size")["score"].mean()
    assert scores.index.tolist() == [8, 16]
    for cell_id in ("table", "report"):
        (output,) = outputs[cell_id]
        assert all(f"{score:.1f} ±" in output.data["text/html"] for score in scores)
    (status,) = outputs["status"]
    assert "<td>4</td>" in status.data["text/html"]
    (figure,) = outputs["figure"]
    assert figure.data["image/png"].startswith("iVBOR")  # the PNG signature in Base64
    assert outputs["imports"][0].text == "set()\n"
