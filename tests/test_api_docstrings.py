"""Every class, function, method and property that the API reference shows has a docstring."""

import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import hca_emu

REFERENCE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
ENTRIES = re.findall(r"^\.\. auto(?:module|class):: (\S+)", REFERENCE, re.MULTILINE)
METHOD_TYPES = (property, functools.cached_property, classmethod, staticmethod)


def is_ours(thing):
    return (inspect.isclass(thing) or inspect.isfunction(thing)) and thing.__module__.startswith("hca_emu")


def shown_by(entry):
    """The classes and functions that an automodule or autoclass directive shows."""
    try:
        target = importlib.import_module(entry)
    except ModuleNotFoundError:
        target = pkgutil.resolve_name(entry)
    if inspect.isclass(target):
        return [target]
    if target is hca_emu or hasattr(target, "__all__"):
        return [thing for name in target.__all__ if is_ours(thing := getattr(target, name))]
    public = (thing for name, thing in vars(target).items() if not name.startswith("_"))
    return [thing for thing in public if is_ours(thing) and thing.__module__ == target.__name__]


def undocumented(thing):
    # Python gives a named tuple or a dataclass its signature as a docstring.
    if not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}("):
        yield f"{thing.__module__}.{thing.__qualname__}"
    for owner in filter(is_ours, getattr(thing, "__mro__", ())):
        for name, member in vars(owner).items():
            is_method = inspect.isfunction(member) or isinstance(member, METHOD_TYPES)
            is_shown = is_method and not name.startswith("_") and inspect.getattr_static(thing, name) is member
            if is_shown and not any(has_docstring(vars(base).get(name)) for base in thing.__mro__):
                yield f"{owner.__module__}.{owner.__qualname__}.{name}"


def has_docstring(member):
    return member is not None and bool(member.__doc__)


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_name_in_the_reference_has_a_docstring(entry):
    shown = shown_by(entry)
    assert shown
    assert sorted({name for thing in shown for name in undocumented(thing)}) == []
