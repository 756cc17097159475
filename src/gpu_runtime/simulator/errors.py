"""The simulator's one error."""

from collections.abc import Collection


class SimulatorError(Exception):
    """A node cannot be built or changed as asked. The message gives the cause and the cure."""


def check_choice(kind: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise SimulatorError(f"there is no {kind} {name!r}. Choose from: {', '.join(choices)}.")
