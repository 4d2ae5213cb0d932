"""Sphinx's configuration, for `make docs`."""

import builtins
import inspect
import re
import shutil
import sys
from pathlib import Path
from types import ModuleType

from sphinx.addnodes import pending_xref
from sphinx.util import logging

import hca_emu

project = "hca-emu"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
myst_heading_anchors = 3
smartquotes = False  # It would turn the two hyphens of an option into a dash.

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False

default_role = "code"  # Docstrings use single backticks, as Markdown does.
add_module_names = False
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "show-inheritance": True,
    "inherited-members": "BaseException, Exception, OSError, Enum, Flag, int, str, tuple",
}


def public_names(module):
    """Its __all__, or else the classes and functions that it defines without a leading underscore."""
    members = inspect.getmembers(module, lambda value: inspect.isclass(value) or inspect.isfunction(value))
    defined = [name for name, value in members if value.__module__ == module.__name__]
    return getattr(module, "__all__", [name for name in defined if not name.startswith("_")])


# hca.cm and its like are attributes of the package. autodoc must be able to import them by those names.
for name in hca_emu.__all__:
    if isinstance(module := getattr(hca_emu, name), ModuleType):
        sys.modules[f"hca_emu.{name}"] = module
        module.__all__ = public_names(module)


def add_menu(app, page, source):
    """The README's table of pages is the site's menu, so that the README needs no markup that a forge would show."""
    if page == root_doc:
        entries = re.findall(r"^\| \[(.+?)\]\((\S+)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n".join(
            ["", "```{toctree}", ":hidden:", *(f"{title} <{path}>" for title, path in entries), "```"]
        )


def leave_builtins_unlinked(app, doctree):
    """Sphinx would take the `type` of an annotation for any attribute of that name, such as QueuePair.type."""
    for reference in doctree.findall(pending_xref):
        if hasattr(builtins, reference["reftarget"]):
            reference.attributes.pop("refspecific", None)


def check_api_is_complete(app, env):
    """Warn of each public name of a documented module that got no entry."""
    python = env.get_domain("py")
    for module in python.modules:
        for name in public_names(sys.modules[module]):
            if f"{module}.{name}" not in python.objects:
                logging.getLogger(__name__).warning("%s.%s is missing from the API reference", module, name)


def add_index_page(app, error):
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_menu)
    app.connect("doctree-read", leave_builtins_unlinked)
    app.connect("env-check-consistency", check_api_is_complete)
    app.connect("build-finished", add_index_page)
