import os
import subprocess
import sys


def test_the_benchmark_runs_with_no_download(pytestconfig, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks", "hsnet-200px", "--quick"]
    table = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=offline, text=True)
    assert "synthetic data and random weights" in table and "×" in table.splitlines()[-1]
