"""Flags as Go's and glibc's parsers take them: one dash or two, `=` or a space, and `--switch=false`."""

from __future__ import annotations

import os

from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.values import NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_TRUE = ("1", "t", "true")
_FALSE = ("0", "f", "false")


class Flag(NamedTuple):
    names: str
    """Separated by spaces. The first is the key of its value."""
    kind: str = "value"
    """value, list, switch, or optional for one whose value comes only after `=`."""
    variable: str = ""
    refused: str = ""
    """Why we cannot honour it."""


class HelpWanted(Exception):
    """Carries the text."""


def parse(
    command: str, flags: list[Flag], arguments: list[str], *, stop: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """The values by flag, and the other arguments. With `stop`, the first of those ends the flags."""
    by_name = {name: flag for flag in flags for name in flag.names.split()}
    given: dict[Flag, list[str]] = {}
    operands: list[str] = []
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        name, attached, value = argument.lstrip("-").partition("=")
        if argument == "--" or not argument.startswith("-") or not name:
            operands += [] if argument == "--" else [argument]
            if stop or argument == "--":
                operands += rest
                break
        elif name in ("h", "help", "?"):
            raise HelpWanted(usage(command, flags))
        elif name not in by_name:
            if argument.startswith("--") or len(name) < 2 or name[0] not in by_name:
                raise Refusal(
                    f"there is no flag {quoted(argument.partition('=')[0])}. See `{command} --help`."
                )
            # Short flags that are run together, or one with its value.
            rest[:0] = [argument[:2], "-" * (by_name[name[0]].kind == "switch") + argument[2:]]
        else:
            flag = by_name[name]
            if not attached and flag.kind in ("value", "list") and not rest:
                raise Refusal(f"{argument} needs a value.")
            implied = {"switch": "true", "optional": ""}.get(flag.kind)
            given.setdefault(flag, []).append(
                value if attached else rest.pop(0) if implied is None else implied
            )
    return {flag.names.split()[0]: _value(flag, given.get(flag)) for flag in flags}, operands


def _value(flag: Flag, texts: list[str] | None) -> Any:
    name = "--" + flag.names.split()[0]
    if texts is None and os.environ.get(flag.variable):
        name, texts = f"{name} (from {flag.variable})", [os.environ[flag.variable]]
    value: Any = texts[-1] if texts else None
    if flag.kind == "list":
        value = texts or []
    elif flag.kind == "switch":
        value = value is not None and boolean(name, value)
    if flag.refused and value:
        raise Refusal(f"gpu-runtime cannot honour {name}: {flag.refused}.")
    return value


def boolean(name: str, text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise Refusal(f"{name} is true or false, not {quoted(text)}.")
    return text.lower() in _TRUE


def items(values: list[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def usage(command: str, flags: list[Flag]) -> str:
    lines = [
        "  "
        + ", ".join("-" * min(len(name), 2) + name for name in flag.names.split())
        + " VALUE" * (flag.kind in ("value", "list"))
        for flag in flags
        if not flag.refused
    ]
    return "\n".join([f"{command}, as gpu-runtime provides it. Flags:", *lines])


def no_operands(command: str, operands: list[str]) -> None:
    if operands:
        raise Refusal(f"`{command}` takes no argument such as {quoted(operands[0])}.")


def dispatch(command: str, verbs: Mapping[str, Callable[[list[str]], None]], arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("help", "-h", "--help"):
        raise HelpWanted(f"{command}, as gpu-runtime provides it. Commands: {', '.join(verbs)}")
    if arguments[0] not in verbs:
        raise Refusal(
            f"gpu-runtime provides no `{command} {quoted(arguments[0])[1:-1]}`. It has {', '.join(verbs)}."
        )
    verbs[arguments[0]](arguments[1:])
