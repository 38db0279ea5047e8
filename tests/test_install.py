"""The wheel, away from the checkout. Its dependencies are this environment's."""

import os
import re
import subprocess
import sys
import zipfile

import pytest


@pytest.fixture(scope="module")
def unpacked(pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=pytestconfig.rootpath)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def run(unpacked, folder, *arguments):
    settings = os.environ | {"PYTHONPATH": str(unpacked)}
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=settings, text=True)


def test_no_dependency_has_an_upper_bound(unpacked):
    needs = re.findall("Requires-Dist: (.*)", next(unpacked.glob("*.dist-info/METADATA")).read_text(encoding="utf-8"))
    assert needs and not [need for need in needs if re.search("<|~=|==", need.partition(";")[0])]


def test_the_report_runs_on_the_wheels_notebook_and_weights(unpacked, tmp_path):
    assert str(unpacked) in run(unpacked, tmp_path, "-c", "import fsslab; print(fsslab.__file__)")
    run(unpacked, tmp_path, "-m", "fsslab", "report", "--set", "preset=smoke")
    assert "data:image/png" in (tmp_path / "reports/00_start_here.html").read_text(encoding="utf-8")
    assert (unpacked / "fsslab/viz/brush.js").exists() and len(list(unpacked.glob("fsslab/studies/*/*.csv"))) == 2


def test_the_core_imports_without_jupyter_or_plotting(unpacked, tmp_path):
    absent = ["IPython", "ipywidgets", "matplotlib", "papermill", "platformdirs", "pycocotools", "seaborn", "sklearn"]
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); import fsslab.studies; print(fsslab.train.__name__)"
    assert run(unpacked, tmp_path, "-c", code) == "train\n"
