import json
import re

import nbformat
import papermill
import pytest

import fsslab
from fsslab import studies
from fsslab.viz.report import notebooks, write_reports


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return tmp_path_factory.mktemp("reports")


@pytest.mark.parametrize("name", notebooks())
def test_every_notebook_runs_and_reads_offline(name, reports):
    index = write_reports([name], reports, {"preset": "smoke"}).read_text()
    page, cells = (reports / f"{name}.html").read_text(), json.loads((reports / f"{name}.ipynb").read_text())["cells"]
    assert f'href="{name}.html"' in index and "preset=smoke" in index
    assert not re.search(r'<script[^>]+src="https?:', page) and "widget-view" not in json.dumps(cells)
    for cell in cells:
        if cell["cell_type"] == "code" and re.search(r"\.explore\(|Browser\(", "".join(cell["source"])):
            assert "data:image/png" in json.dumps(cell["outputs"])
    if "book.verdicts()" in json.dumps(cells):
        assert re.search("supported|contradicted|inconclusive", json.dumps(cells[-1]["outputs"]))
    assert "data:image/" in page and "synthetic" in page


def test_every_question_is_in_a_notebook():
    text = "".join(file.read_text() for file in notebooks().values())
    assert set(re.findall(r'explore\(\\"(\w+)', text)) == set(studies.QUESTIONS)


def test_a_report_never_replaces_a_persons_notebook(tmp_path):
    (tmp_path / "00_start_here.ipynb").write_bytes(notebooks()["00_start_here"].read_bytes())
    with pytest.raises(fsslab.InputError, match="would overwrite"):
        write_reports(["00_start_here"], tmp_path, {})


def test_a_saved_notebook_shows_its_final_progress_in_a_short_log(tmp_path):
    code = "import time; from fsslab.progress import track\nfor _ in track(range(300), 'Working'): time.sleep(0.01)"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), tmp_path / "slow.ipynb")
    done = papermill.execute_notebook(tmp_path / "slow.ipynb", None, kernel_name="python3")
    updates = "".join(output["text"] for output in done.cells[0].outputs).split("\r")
    assert "300/300" in updates[-1] and len(updates) < 60


def test_a_mistyped_parameter_fails(tmp_path):
    with pytest.raises(fsslab.InputError, match="Unknown parameter 'shot'"):
        write_reports(["03_feature_maps"], tmp_path, {"shot": 2})
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown parameter 'shot'"):
        papermill.execute_notebook(notebooks()["03_feature_maps"], tmp_path / "out.ipynb", {"shot": 2})


def test_report_accepts_any_parameter_declaration_and_keeps_edited_pages(tmp_path, caplog):
    declarations = 'from typing import Literal\n%precision 2\nmode: Literal["a", "b=c"] = "a"\nx, y = 1, 2'
    cells = [
        nbformat.v4.new_code_cell(declarations, metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("print(mode * (6 // x))"),
    ]
    source = tmp_path / "example.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}}), source)
    output_directory = tmp_path / "reports"
    with pytest.raises(fsslab.InputError, match="Unknown parameter 'Literal'"):
        write_reports([source], output_directory, {"Literal": 0})
    with pytest.raises(fsslab.InputError, match="ZeroDivisionError"):
        write_reports([source], output_directory, {"x": 0})
    assert "ZeroDivisionError" in (output_directory / "example.ipynb").read_text()
    assert "example.html" in write_reports([source], output_directory, {"mode": "b=c", "x": 3}).read_text()
    assert "b=cb=c" in (output_directory / "example.html").read_text()
    assert not caplog.text
    (output_directory / "example.html").write_text("edited")
    with pytest.raises(fsslab.InputError, match="edited since"):
        write_reports([source], output_directory, {})
