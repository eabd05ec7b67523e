"""The site: the README, the manual's Markdown pages, and a reference from the docstrings."""

import pkgutil
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from jinja2 import Template
from sphinx.application import Sphinx

import gpuloss
import gpuloss.integrations

ROOT = Path(__file__).parents[1]
MOVED = {"README.md": "index.jinja", "CHANGELOG.md": "changelog.jinja", "docs/": ""}

project, release = "gpuloss", gpuloss.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
source_suffix = {".md": "markdown", ".jinja": "markdown", ".rst": "restructuredtext"}
html_theme, html_title = "furo", f"{project} {release}"
html_copy_source = html_show_copyright = smartquotes = False
myst_heading_anchors = 6

default_role = "py:obj"  # `name` is code, and a link if the reference has that name
toc_object_entries_show_parents = "hide"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False

# MONAI 1.6 cannot be imported without this name, which torch 2.16 lacks.
vars(torch.jit).setdefault("interface", lambda declared: declared)


def modules_of(package: ModuleType) -> list[str]:
    found = pkgutil.iter_modules(package.__path__)
    return [f"{package.__name__}.{each.name}" for each in found if not each.name.startswith("_")]


def manual() -> list[str]:
    """Every Markdown page, in the order of the README's table."""
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\.md\)", (ROOT / "README.md").read_text(), re.M)
    return list(dict.fromkeys(listed + sorted(page.stem for page in ROOT.glob("docs/*.md"))))


def from_root(name: str) -> str:
    """A page from the folder above, with its relative links as seen from this one."""
    return re.sub(r"\]\((?=[\w./-]+[#)])", "](../", (ROOT / name).read_text())


def read_page(app: Sphinx, name: str, source: list[str]) -> None:
    """All but the manual's pages are Jinja templates, so that they list what is there."""
    if app.env.doc2path(name).suffix != ".md":
        helpers = {"from_root": from_root, "manual": manual, "modules_of": modules_of}
        source[0] = Template(source[0]).render(gpuloss=gpuloss, load=import_module, **helpers)
    for path, page in MOVED.items():
        source[0] = source[0].replace(f"](../{path}", f"]({page}")


def drop_foreign(_app: Sphinx, _kind: str, _name: str, member: Any, *rest: Any) -> None:
    """A forward that is inherited from another library shows its signature alone."""
    if not getattr(member, "__module__", "gpuloss").startswith("gpuloss"):
        rest[-1].clear()  # the docstring's lines


def setup(app: Sphinx) -> None:
    app.connect("source-read", read_page)
    app.connect("autodoc-process-docstring", drop_foreign)
    # Sphinx cannot tell what a template depends on, and warns only of pages that it reads.
    app.connect("env-get-outdated", lambda _app, env, *_changes: env.found_docs)
