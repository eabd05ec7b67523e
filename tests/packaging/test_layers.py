"""Calls go one way, and engines know losses only through their descriptors."""

import ast
import re
from pathlib import Path

import pytest

from gpuloss._runtime.extension import core
from gpuloss._runtime.loss import BY_NAME

ROOT = Path(__file__).parents[2]
CSRC, PACKAGE = ROOT / "csrc", ROOT / "gpuloss"
NATIVE = sorted(file.relative_to(CSRC) for file in CSRC.rglob("*.*"))

# What each folder stands on. It may also include whatever those may.
BELOW = {
    "include": [],
    "torch": ["include"],
    "formulas": ["include"],
    "losses": ["formulas"],
    "core/base": ["include"],
    "core/call": ["core/base", "formulas"],
    "core/plan": ["core/call"],
    "core/products": ["core/plan"],
    "core/overlaps": ["core/plan"],
    "core/lattice": ["core/products"],
    "abi": ["core/lattice", "core/overlaps"],
    "host/base": ["core/plan"],
    "host/pointwise": ["host/base"],
    "host/rows": ["host/base"],
    "host/products": ["host/base", "core/products"],
    "host/overlaps": ["host/base", "core/overlaps"],
    "host/lattice": ["host/base", "core/lattice"],
    "host": ["host/lattice", "host/pointwise", "host/rows", "host/products", "host/overlaps"],
    "cuda/device": ["core/plan"],
    "cuda/pointwise": ["cuda/device"],
    "cuda/rows": ["cuda/device"],
    "cuda/products": ["cuda/device", "core/products"],
    "cuda/hopper": ["cuda/products"],
    "cuda/overlaps": ["cuda/device", "core/overlaps"],
    "cuda/lattice": ["cuda/device", "core/lattice"],
    "cuda": ["cuda/lattice", "cuda/pointwise", "cuda/rows", "cuda/hopper", "cuda/overlaps"],
}
PYTHON_LAYERS = ["_version", "_C", "_build_record", "_runtime", "_distributed", "losses"]
PYTHON_LAYERS += ["functional", "_patch", "models", "integrations", "__init__", "__main__"]


def layer_of(file):
    return "losses" if file.parts[0] == "losses" else str(file.parent)


def reach_of(layer):
    return {layer}.union(*map(reach_of, BELOW[layer]))


def code_of(file):
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", (CSRC / file).read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("file", NATIVE, ids=str)
def test_includes_go_down(file):
    code = code_of(file)
    for name in re.findall(r'#include "(.*)"', code):
        (found,) = {
            x for x in (Path(name), file.parent / name, Path("include", name)) if x in NATIVE
        }
        assert layer_of(found) in reach_of(layer_of(file))
    if layer_of(file) != "torch":
        assert not re.search(r"#include <(torch|ATen|c10|pybind11|Python)|TORCH_", code)
    if layer_of(file) not in ("torch", "abi", "include"):
        assert not re.search(r"\bgpuloss_(forward|backward|scale|find_loss|loss_at)\b", code)


def test_no_engine_names_a_loss():
    names = [file.stem for file in CSRC.glob("losses/*/*.h") if file.parent.name != "internal"]
    names = [name for name in names if name != "value"]  # which is a word of its own
    pattern = re.compile(rf"(?<![a-z])({'|'.join(names)})(?![a-z0-9])", re.IGNORECASE)
    engines = [file for file in NATIVE if file.parts[0] not in ("losses", "formulas")]
    found = [(file, name) for file in engines for name in pattern.findall(code_of(file))]
    assert [(file, name) for file, name in found if name != "L1"] == []  # that is a cache


def test_python_declares_every_loss():
    assert sorted(BY_NAME) == sorted(core.list_losses())


@pytest.mark.parametrize(
    "file", sorted(x.relative_to(PACKAGE) for x in PACKAGE.rglob("*.py")), ids=str
)
def test_imports_go_down(file):
    own = PYTHON_LAYERS.index(file.parts[0].removesuffix(".py"))
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for path in (f"{prefix}{name.name}.__init__".split(".") for name in node.names):
                assert path[0] != "gpuloss" or PYTHON_LAYERS.index(path[1]) <= own


@pytest.mark.parametrize("file", [x for x in NATIVE if "__global__" in code_of(x)], ids=str)
def test_a_kernel_file_opens_with_what_it_does(file):
    assert (CSRC / file).read_text().startswith("/* ")
