"""The core, linked into a C program with no torch."""

import subprocess
from pathlib import Path

import gpuloss
from buildsys import core


def test_c_program(tmp_path):
    objects = core.compile_core(tmp_path, cuda=None)
    source, program = Path(__file__).with_name("abi.c"), tmp_path / "abi"
    include = f"-I{gpuloss.get_include()}"
    subprocess.run(["cc", "-std=c11", include, source, *objects, "-lm", "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, "")
