"""Follows docs/adding-a-loss.md in a copy of the project, under other names."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/adding-a-loss.md").read_text()
# Each block follows a line that ends with its file.
BLOCKS = re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL)
RENAMED = {"log_cosh": "my_cosh", "LOG_COSH": "MY_COSH", "LogCosh": "MyCosh"}
RENAMED |= {"quantile": "my_pinball", "QUANTILE": "MY_PINBALL", "Quantile": "MyPinball"}
RENAMED |= {"COMPLEMENT": "MY_COMPLEMENT"}


def renamed(text):
    return re.sub("|".join(RENAMED), lambda match: RENAMED[match[0]], text)


@pytest.mark.parametrize("name", ["log_cosh", "quantile"])
def test_a_loss_is_three_short_pieces_of_the_project(name):
    own = [(file, code) for file, code in BLOCKS if name in code]
    assert len({file for file, _ in own}) == 3
    assert sum(bool(line) for _, code in own for line in code.splitlines()) < 60
    assert all(code in (ROOT / file).read_text() for file, code in own)


def test_following_it(tmp_path):
    for folder in ("buildsys", "csrc", "gpuloss", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for file, code in BLOCKS:
        path = tmp_path / renamed(file)
        text = path.read_text() if path.exists() else code
        path.write_text(text.replace(code, (code if path.exists() else "") + renamed(code)))

    def run(*command):
        variables = {**os.environ, "MAKEFLAGS": "", "PYTHONPATH": str(tmp_path)}
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    # Only the library changes, so this spares compiling the binding again.
    run("make", "-f", "buildsys/library.mk", "shared", "NVCC=", "CFLAGS=-O0")
    shutil.copy(tmp_path / "build/libgpuloss/lib/libgpuloss.so.1", tmp_path / "gpuloss")
    files = [f"tests/contract/test_{name}.py" for name in ("accuracy", "api", "changed_inputs")]
    printed = run(sys.executable, "-m", "pytest", *files, "-k", "my_ and not cuda")
    assert int(re.search(r"(\d+) passed", printed)[1]) > 100
