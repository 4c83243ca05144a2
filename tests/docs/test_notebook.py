from pathlib import Path

import nbformat
from nbclient import NotebookClient

import fedcvr_ray

ROOT = Path(__file__).parents[2]


def test_the_notebook_runs_in_jupyter_shows_a_figure_and_saves_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("Warning" in output.get("text", "") for output in outputs)
    model = fedcvr_ray.load_model(tmp_path / "results" / "notebook" / "model.safetensors")
    assert 0.99 < model.privacy["epsilon_patient"] <= 1 and not model.privacy["nominal"]
