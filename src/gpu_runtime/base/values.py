"""`typing.NamedTuple`, without importing `typing`.

`typing` brings in `re`, `enum`, `functools` and `collections`, which together cost a container's start
more than all of our own code does. Type checkers see the real class; at run time the small one below
stands in. Modules that use it need `from __future__ import annotations`.
"""

from __future__ import annotations

TYPE_CHECKING = False

if TYPE_CHECKING:
    from typing import NamedTuple
else:
    from _collections import _tuplegetter  # the field descriptor of collections.namedtuple, in C

    class _Value(tuple):
        """The base of every declared class: a tuple with the methods of a named one."""

        __slots__ = ()

        def __new__(cls, *values, **named):
            missing = cls._fields[len(values) :]
            if missing:
                defaults = cls._field_defaults
                try:
                    values += tuple([named.pop(key) if key in named else defaults[key] for key in missing])
                except KeyError as error:
                    raise TypeError(f"{cls.__name__} needs a value for {error}") from error
            if named or len(values) != len(cls._fields):
                raise TypeError(f"{cls.__name__} has the fields {cls._fields}")
            return tuple.__new__(cls, values)

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
            return f"{type(self).__name__}({fields})"

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def _replace(self, **changes):
            return type(self)(**{**self._asdict(), **changes})

    class _Declaration(type):
        """Turns the body of `class X(NamedTuple)` into a subclass of _Value, with a descriptor for each field."""

        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = tuple(body["__annotations__"])
            body["_field_defaults"] = {field: body[field] for field in fields if field in body}
            for position, field in enumerate(fields):
                body[field] = _tuplegetter(position, None)
            return type(name, (_Value,), {**body, "_fields": fields, "__slots__": ()})

    class NamedTuple(metaclass=_Declaration):
        pass


__all__ = ["NamedTuple"]
