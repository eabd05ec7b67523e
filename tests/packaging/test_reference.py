"""Every public name has a docstring, and the site builds without a warning and shows them all."""

import ast
import inspect
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import gpuloss

ROOT = Path(__file__).parents[2]


def public_objects():
    models = [getattr(gpuloss.models, name) for name in gpuloss.models.__all__]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (gpuloss, gpuloss.functional, *models)
        for name in module.__all__
        if name != "__version__"
    }


def integrations():
    """Their public names, from the source, since their libraries are slow to import."""
    folder = ROOT / "gpuloss/integrations"
    for file in (*folder.glob("[!_]*.py"), *folder.glob("[!_]*/__init__.py")):
        module = file.parent.name if file.stem == "__init__" else file.stem
        listed = re.search(r"^__all__ = (\[.*?\])", file.read_text(), re.DOTALL | re.MULTILINE)
        yield from (f"gpuloss.integrations.{module}.{name}" for name in ast.literal_eval(listed[1]))


def has_own_docstring(value):
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    # A named tuple without one gets its signature.
    return bool(text) and not text.startswith(f"{value.__name__}(")


def test_every_public_name_has_its_own_docstring():
    assert [name for name, value in public_objects().items() if not has_own_docstring(value)] == []


def test_every_family_has_a_title():
    families = [family for _, family in inspect.getmembers(gpuloss.losses, inspect.ismodule)]
    public = [family for family in families if hasattr(family, "__all__")]
    assert public
    assert [family for family in public if not re.match(r"[^:.\n]+: ", family.__doc__)] == []


def test_the_site_has_every_page_and_every_public_name(tmp_path):
    libraries = ["monai", "pytorch_metric_learning", "segmentation_models_pytorch"]
    for needed in ("sphinx", "myst_parser", "furo", "sentence_transformers", *libraries):
        if find_spec(needed) is None:
            pytest.skip(f"needs {needed}")
    command = [sys.executable, "-m", "sphinx", "-W", "-q", "docs", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

    front = (tmp_path / "index.html").read_text()
    pages = ["changelog", *(page.stem for page in ROOT.glob("docs/*.md"))]
    assert [page for page in pages if f'href="{page}.html"' not in front] == []

    objects = public_objects()
    names = [
        *(f"module-{name}" if inspect.ismodule(x) else name for name, x in objects.items()),
        *(f"{name}.forward" for name, x in objects.items() if hasattr(x, "forward")),
        *integrations(),
    ]
    reference = "".join(page.read_text() for page in tmp_path.glob("reference/*.html"))
    assert [name for name in names if f'id="{name}"' not in reference] == []
