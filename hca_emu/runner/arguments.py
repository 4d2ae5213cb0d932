"""Checks the JSON arguments of a command of `hca-emu ctl` against the signature of the function that carries it out."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, TypeVar

from ..uapi.schema import malformed

T = TypeVar("T")


def _is_a(value: object, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is UnionType:
        return any(_is_a(value, part) for part in parts)
    if origin is list:
        return isinstance(value, list) and all(_is_a(each, parts[0]) for each in value)
    return isinstance(value, int | float if kind is float else origin or kind)


def with_arguments(function: Callable[..., T], arguments: Mapping[str, object]) -> Callable[[], T]:
    """Refuses arguments that are missing, unknown or of another type."""
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise malformed(f"{function.__name__}: {error}") from None
    for name, value in arguments.items():
        if not _is_a(value, function.__annotations__[name]):
            raise malformed(f"{function.__name__} cannot take {name} as {'NULL' if value is None else repr(value)}")
    return functools.partial(function, **arguments)
