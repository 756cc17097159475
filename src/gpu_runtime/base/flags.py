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
# The value that these kinds of flag have when they stand alone. The other kinds take the next argument.
_IMPLIED = {"switch": "true", "optional": ""}


class Flag(NamedTuple):
    """A flag that a command accepts."""

    names: str
    """Separated by spaces. The first is the key of its value."""
    kind: str = "value"
    """value, list, switch, or optional for one whose value comes only after `=`."""
    variable: str = ""
    """The environment variable that stands in when the flag is not given."""
    refused: str = ""
    """Why we cannot honour it, if we cannot."""


class HelpWanted(Exception):
    """The command line asks for help, which is this exception's text."""


def parse(
    command: str, flags: list[Flag], arguments: list[str], *, stop: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Gives each flag's value by its first name, and the operands. With `stop`, an operand ends the flags."""
    by_name = {name: flag for flag in flags for name in flag.names.split()}
    given: dict[Flag, list[str]] = {flag: [] for flag in flags}
    operands: list[str] = []
    rest = list(arguments)
    while rest and not (stop and operands):
        argument = rest.pop(0)
        if argument == "--":
            break
        name, equals, attached = argument.lstrip("-").partition("=")
        if not argument.startswith("-") or not name:
            operands.append(argument)
        elif name in ("h", "help", "?"):
            raise HelpWanted(_usage(command, flags))
        elif flag := by_name.get(name):
            given[flag].append(attached if equals else _take_value(flag, argument, rest))
        elif not argument.startswith("--") and (flag := by_name.get(name[0])):
            # Short flags are run together: -ab is `-a -b` if -a is a switch, and otherwise `-a b`.
            rest[:0] = [argument[:2], "-" + argument[2:] if flag.kind == "switch" else argument[2:]]
        else:
            cause = f"there is no flag {quoted(argument.partition('=')[0])}"
            raise Refusal(cause, cure=f"See `{command} --help`.", code="command.unknown-flag")
    return {flag.names.split()[0]: _value(flag, given[flag]) for flag in flags}, operands + rest


def _take_value(flag: Flag, argument: str, rest: list[str]) -> str:
    """Gives the value of a flag that has no `=`, taking the next argument if its kind needs one."""
    if flag.kind in _IMPLIED:
        return _IMPLIED[flag.kind]
    if not rest:
        raise Refusal(f"{argument} needs a value", cure="Put one after it.", code="command.missing-value")
    return rest.pop(0)


def _value(flag: Flag, texts: list[str]) -> Any:
    """Makes a flag's value from each time it was given, or else from its variable. The last time wins."""
    name = "--" + flag.names.split()[0]
    if not texts and os.environ.get(flag.variable):
        name, texts = f"{name} (from {flag.variable})", [os.environ[flag.variable]]
    value: Any = texts[-1] if texts else None
    if flag.kind == "list":
        value = texts
    elif flag.kind == "switch":
        value = value is not None and boolean(name, value)
    if flag.refused and value:
        cause = f"gpu-runtime cannot honour {name}: {flag.refused}"
        raise Refusal(cause, cure="Leave it out.", code="command.unsupported-flag")
    return value


def boolean(name: str, text: str) -> bool:
    """Reads the words that Go takes for true and false."""
    if text.lower() not in _TRUE + _FALSE:
        cause = f"{name} is true or false, not {quoted(text)}"
        raise Refusal(cause, cure="Give one of those.", code="command.bad-value")
    return text.lower() in _TRUE


def items(values: list[str]) -> list[str]:
    """Splits the values of a list flag at their commas."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def _usage(command: str, flags: list[Flag]) -> str:
    lines = [f"{command}, as gpu-runtime provides it. Flags:"]
    for flag in flags:
        if not flag.refused:
            names = ", ".join(f"-{name}" if len(name) == 1 else f"--{name}" for name in flag.names.split())
            lines.append(f"  {names}" if flag.kind in _IMPLIED else f"  {names} VALUE")
    return "\n".join(lines)


def no_operands(command: str, operands: list[str]) -> None:
    """Refuses any argument that is not a flag."""
    if operands:
        cause = f"`{command}` takes no argument such as {quoted(operands[0])}"
        raise Refusal(cause, cure="Leave it out.", code="command.unexpected-argument")


def dispatch(command: str, verbs: Mapping[str, Callable[[list[str]], None]], arguments: list[str]) -> None:
    """Calls the verb that the first argument names, with the other arguments."""
    if not arguments or arguments[0] in ("help", "-h", "--help"):
        raise HelpWanted(f"{command}, as gpu-runtime provides it. Commands: {', '.join(verbs)}")
    if arguments[0] not in verbs:
        cause = f"gpu-runtime provides no `{command} {quoted(arguments[0])[1:-1]}`"
        raise Refusal(cause, cure=f"It has {', '.join(verbs)}.", code="command.unknown-command")
    verbs[arguments[0]](arguments[1:])
