"""Builds the recording's dataclasses from their JSON, checking each value's type."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def decode(kind: type[T], value: Any) -> T:
    """Raises TypeError, ValueError or AttributeError if the value doesn't have that shape."""
    return cast(T, _decoder(cast(Any, kind))(value))


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}
        return lambda value: kind(**{k: fields[k](v) for k, v in value.items() if k in fields})
    if origin is UnionType:
        (inner,) = (_decoder(argument) for argument in arguments if argument is not NoneType)
        return lambda value: None if value is None else inner(value)
    if origin is Mapping:
        entry = _decoder(arguments[1])
        return lambda value: {key: entry(item) for key, item in value.items()}
    if origin is tuple and arguments[-1] is Ellipsis:
        element = _decoder(arguments[0])
        return lambda value: tuple(map(element, value))
    if origin is tuple:
        parts = [_decoder(argument) for argument in arguments]
        return lambda value: tuple(part(item) for part, item in zip(parts, value, strict=True))

    def scalar(value: Any) -> Any:
        if not isinstance(value, (int, float) if kind is float else kind):
            raise TypeError(f"{value!r:.40} is no {kind.__name__}")
        return value

    return scalar
