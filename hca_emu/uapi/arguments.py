"""A request's fields become a function's arguments, so its signature says what a well-formed request is."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, NamedTuple, TypeVar

from ..errors import Refusal

T = TypeVar("T")


def malformed(why: str) -> Refusal:
    return Refusal("answer a malformed request", why)


class _Signature(NamedTuple):
    types: dict[str, Any]
    required: frozenset[str]
    others: Any  # the type of **keywords, or None if it takes none


@functools.cache
def _signature(function: Callable[..., object], skipped: int) -> _Signature:
    parameters = list(inspect.signature(function).parameters.values())
    rest = parameters.pop().annotation if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD else None
    # Nothing is of the type None, so no field can stand in for a leading argument.
    types = {one.name: None if place < skipped else one.annotation for place, one in enumerate(parameters)}
    return _Signature(types, frozenset(one.name for one in parameters[skipped:] if one.default is one.empty), rest)


def _is_a(value: object, kind: Any) -> bool:
    if type(value) is kind or kind is Any:
        return True
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return any(_is_a(value, part) for part in parts)
    if origin is dict:
        return isinstance(value, dict) and all(_is_a(each, parts[1]) for each in value.values())
    if origin is list:
        return isinstance(value, list) and all(_is_a(each, parts[0]) for each in value)
    return kind is not None and isinstance(value, int | float if kind is float else kind)


def check_arguments(function: Callable[..., object], fields: Mapping[str, object], skipped: int = 0) -> None:
    """Refuse fields that are missing, unknown or of another type. The first `skipped` parameters are the caller's."""
    types, required, others = _signature(function, skipped)
    if not required <= fields.keys():
        raise malformed(f"{function.__name__} lacks {', '.join(sorted(required - fields.keys()))}")
    for name, value in fields.items():
        kind = types.get(name, others)
        if type(value) is not kind and not _is_a(value, kind):
            raise malformed(f"{function.__name__} cannot take {name} as {'NULL' if value is None else repr(value)}")


def call_with(fields: Mapping[str, object], function: Callable[..., T], *leading: object) -> T:
    check_arguments(function, fields, len(leading))
    return function(*leading, **fields)
