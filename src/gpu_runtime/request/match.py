"""GPU_RUNTIME_MATCH: what `any` may choose among.

The grammar is that of the requirements: spaces separate alternatives, and commas an alternative's terms. Unlike
those, it is written for us alone, so a term that we do not understand is refused and not passed over.
"""

from __future__ import annotations

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.base.versions import is_number, parse_version
from gpu_runtime.request.model import MATCH
from gpu_runtime.request.requirements import OPERATORS

_UNITS = {
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("mgt", 2)},
    **{f"{prefix}{end}": 1024**power for power, prefix in enumerate("mgt", 2) for end in ("i", "ib")},
}


class Traits(NamedTuple):
    """What terms are compared with: those of a whole GPU, or of one MIG device."""

    memory: int
    name: str
    arch: str
    profile: str = ""
    """Empty for a whole GPU."""


class Term(NamedTuple):
    key: str
    operator: str
    value: str | tuple[int, ...]
    """A pattern for `name` and `profile`. Otherwise numbers to compare: a version, or a count of bytes."""

    def holds(self, traits: Traits) -> bool:
        if isinstance(self.value, str):
            return _fits(getattr(traits, self.key).lower(), self.value) == (self.operator == "=")
        have = (traits.memory,) if self.key == "memory" else parse_version(traits.arch) or (0,)
        return (have > self.value) - (have < self.value) in OPERATORS[self.operator]


class Match(NamedTuple):
    """A parsed expression. With no alternatives, it matches every whole GPU."""

    alternatives: tuple[tuple[Term, ...], ...]

    @property
    def wants_mig(self) -> bool:
        return any(map(_is_for_mig, self.alternatives))

    def matches(self, traits: Traits) -> bool:
        """Whether an alternative holds. One with `profile` is for MIG devices, and any other for whole GPUs."""
        return any(
            _is_for_mig(terms) == bool(traits.profile) and all(term.holds(traits) for term in terms)
            for terms in self.alternatives or ((),)
        )


def parse_match(expression: str) -> Match:
    if len(expression) > limits.MATCH_CHARACTERS:
        cause = f"{MATCH} has more than {limits.MATCH_CHARACTERS} characters, which is the limit"
        raise Refusal(cause, cure="Shorten it.", code="request.too-long")
    split = (tuple(map(_parse_term, filter(None, text.split(",")))) for text in expression.split())
    alternatives = tuple(filter(None, split))
    spaced = " ".join(expression.split())
    if ", " in spaced or " ," in spaced:
        cause = f"{MATCH} has a space beside a comma, where a space means `or` and a comma `and`"
        raise Refusal(cause, cure="Remove one of the two.", code="request.bad-match")
    return Match(alternatives)


def _is_for_mig(terms: tuple[Term, ...]) -> bool:
    return any(term.key == "profile" for term in terms)


def _parse_term(text: str) -> Term:
    def mistake(problem: str) -> Refusal:
        cure = "Write it like memory>=40GiB,name=*A100*,arch>=8.0 or profile=1g.10gb, with * for a space."
        cause = f"{MATCH} has the term {quoted(text)}, but {problem}"
        return Refusal(cause, cure=cure, code="request.bad-match")

    lowered = text.lower()
    key = next((key for key in Traits._fields if lowered.startswith(key)), "")
    operator = next((symbol for symbol in OPERATORS if lowered.startswith(key + symbol)), "")
    value = lowered[len(key + operator) :]
    if not (key and operator and value) or value[0] in "!<>=":
        raise mistake("a term is memory, name, arch or profile, then one of = != < <= > >=, then a value")
    if key in ("name", "profile"):
        if operator not in ("=", "!="):
            raise mistake(f"a {key} can only be compared with = or !=")
        return Term(key, operator, value)
    numbers = parse_version(value) if key == "arch" else _parse_size(value)
    if numbers is None:
        wanted = "a compute capability, such as 8.0" if key == "arch" else "a number and MiB, GiB, MB or GB"
        raise mistake(f"{key} takes {wanted}")
    return Term(key, operator, numbers)


def _parse_size(text: str) -> tuple[int] | None:
    unit = text.lstrip("0123456789.")
    whole, _, fraction = text.removesuffix(unit).partition(".")
    if unit not in _UNITS or not is_number(whole + fraction):
        return None
    return (int(whole + fraction) * _UNITS[unit] // 10 ** len(fraction),)


def _fits(text: str, pattern: str) -> bool:
    """Matches a pattern in which * stands for any characters. `fnmatch` would import `re`."""
    first, *rest = pattern.split("*")
    if not rest:
        return text == first
    if not text.startswith(first):
        return False
    text = text[len(first) :]
    for part in filter(None, rest[:-1]):
        _, found, text = text.partition(part)
        if not found:
            return False
    return text.endswith(rest[-1])
