"""`.ci/run`, in a checkout whose Python and scripts are stand-ins."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("pip_status", [0, 1])
def test_ci_passes_only_if_pytorch_installs(tmp_path, pip_status):
    python = f'case "$*" in *find_spec*) exit 1;; *"pip install"*torch*) exit {pip_status};; esac'
    for name, body in {".venv/bin/python": python, "scripts/setup": "", "scripts/test": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    shutil.copytree(Path(__file__).parents[1] / ".ci", tmp_path / ".ci")
    done = subprocess.run([tmp_path / ".ci/run"], capture_output=True, text=True, check=False)
    assert (done.returncode, "PyTorch did not install" in done.stderr) == (pip_status, bool(pip_status))
