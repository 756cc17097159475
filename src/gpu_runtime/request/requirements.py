"""NVIDIA_REQUIRE_*: what an image demands of the node.

Spaces separate alternatives, of which one must hold; commas separate an alternative's terms, all of which
must. Evaluation stops as soon as the answer is known. A term with an unknown key is passed over, as in NVIDIA's
toolkit (internal/requirements/constraints/factory.go), so that an image from the future still starts.
"""

from __future__ import annotations

from gpu_runtime.base import limits
from gpu_runtime.base.errors import Refusal, quoted
from gpu_runtime.base.values import NamedTuple
from gpu_runtime.base.versions import parse_version
from gpu_runtime.config.settings import Settings
from gpu_runtime.request.model import Requirement
from gpu_runtime.request.sources import is_legacy_image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_PREFIX = "NVIDIA_REQUIRE_"
_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_BYPASS = "set NVIDIA_DISABLE_REQUIRE=1 to start it anyway."

# Operator -> the signs of (have - want) for which it holds. Longer operators come first.
OPERATORS = {"!=": (-1, 1), "<=": (-1, 0), ">=": (0, 1), "=": (0,), "<": (-1,), ">": (1,)}


class Facts(NamedTuple):
    """What terms are compared with. With no GPU, `arch` and `brand` are None, and their terms hold."""

    cuda: str
    driver: str
    arch: str | None = None
    brand: str | None = None

    def describe(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self._asdict().items() if value is not None)


_KNOWN_STARTS = tuple(key + character for key in Facts._fields for character in "!<>=")


def unchecked(refusal: Refusal) -> str:
    """Words the warning that stands for a refusal under `check-requirements: warn`."""
    return f"{refusal.cause}. The container starts all the same, because requests.check-requirements is warn."


def read_requirements(
    env: dict[str, str], settings: Settings, warnings: list[str]
) -> tuple[Requirement, ...]:
    """Collects the requirements that are to be checked."""
    if not settings.check_requirements or env.get("NVIDIA_DISABLE_REQUIRE") in _TRUE:
        return ()
    try:
        requirements = _requirements_in(env)
    except Refusal as refusal:
        if settings.check_requirements != "warn":
            raise
        warnings.append(unchecked(refusal))
        return ()
    for variable, expression in requirements:
        if term := next(filter(_has_unknown_key, expression.replace(",", " ").split()), None):
            warnings.append(
                f"the term {quoted(term)} of {quoted(variable)[1:-1]} is ignored, because its key is not cuda, "
                "driver, arch or brand."
            )
    return requirements


def _has_unknown_key(term: str) -> bool:
    """Whether the term compares something that we do not know. With no operator, it is malformed instead."""
    return not term.lower().startswith(_KNOWN_STARTS) and any(character in term for character in "!<>=")


def _requirements_in(env: dict[str, str]) -> tuple[Requirement, ...]:
    """Gives the NVIDIA_REQUIRE_* variables. A legacy image's CUDA_VERSION is a requirement too."""
    found = [
        Requirement(name, value)
        for name, value in env.items()
        if name.startswith(_PREFIX) and not name.startswith(_PREFIX + "JETPACK") and value.strip()
    ]
    if sum(len(variable) + len(expression) for variable, expression in found) > limits.REQUIREMENT_BYTES:
        raise Refusal(
            f"the {_PREFIX}* variables hold more than {limits.REQUIREMENT_BYTES} bytes, which is the limit",
            cure=f"Shorten them, or {_BYPASS}",
            code="request.too-long",
        )
    if is_legacy_image(env):
        # The toolkit reads it as a semantic version, which may be v11.6.0-rc1+build.
        numbers = env["CUDA_VERSION"].removeprefix("v").replace("+", "-").partition("-")[0]
        major, minor = [*numbers.split("."), "0"][:2]
        if parse_version(f"{major}.{minor}") is None:
            raise Refusal(
                f"CUDA_VERSION is {quoted(env['CUDA_VERSION'])}, which is no version such as 12.4",
                cure=f"Correct it, or {_BYPASS}",
                code="request.bad-cuda-version",
            )
        found.append(Requirement("CUDA_VERSION", f"cuda>={major}.{minor}"))
    return tuple(found)


def term_holds(term: str, facts: Facts) -> bool:
    """Evaluates one term, such as `cuda>=12.4`. Raises ValueError if it is malformed."""
    at = next((i for i, character in enumerate(term) if character in "!<>="), len(term))
    key, rest = term[:at].lower(), term[at:]
    operator = next((symbol for symbol in OPERATORS if rest.startswith(symbol)), None)
    if key not in Facts._fields or operator is None or rest[len(operator) :].startswith(("=", "<", ">", "!")):
        raise ValueError("the key must be followed by one of = != < <= > >= and a value")
    wanted, have = rest[len(operator) :], getattr(facts, key)
    if "" in wanted.split("."):
        missing = "name" if key == "brand" else "number"
        raise ValueError(f"a {missing} is missing, as when the image was built with an unset build argument")
    if key == "brand":
        if operator not in ("=", "!="):
            raise ValueError("a brand can only be compared with = or !=")
        return have is None or (have.lower() == wanted.lower()) == (operator == "=")
    right = parse_version(wanted)
    if right is None:
        raise ValueError("a version holds only digits and dots")
    if have is None:
        return True
    left = parse_version(have) or (0,)
    sign = (left > right) - (left < right)
    return sign in OPERATORS[operator]


def _alternatives(expression: str) -> Iterator[list[str]]:
    """Splits an expression into the terms that count. An alternative with none is left out."""
    split = (
        [term for term in text.split(",") if term and not _has_unknown_key(term)]
        for text in expression.split()
    )
    return filter(None, split)


def satisfying_alternative(requirement: Requirement, facts: Facts) -> str | None:
    """Gives the first alternative that holds, or None. An empty expression holds."""

    def holds(term: str) -> bool:
        try:
            return term_holds(term, facts)
        except ValueError as error:
            raise Refusal(
                f"{quoted(requirement.variable)[1:-1]} has the term {quoted(term)}, but {error}",
                cure=f"Correct it, or {_BYPASS}",
                code="requirements.malformed",
            ) from error

    is_empty = True
    for terms in _alternatives(requirement.expression):
        if all(map(holds, terms)):
            return ",".join(terms)
        is_empty = False
    return "" if is_empty else None


def check_requirement(requirement: Requirement, facts: Facts, subject: str) -> None:
    """Refuses a requirement that `subject` does not meet, naming the alternative that comes nearest."""
    if satisfying_alternative(requirement, facts) is not None:
        return
    alternatives = list(_alternatives(requirement.expression))
    terms, failing = min(((terms, _failing(terms, facts)) for terms in alternatives), key=_distance)
    needs = quoted(",".join(terms), 200)
    if len(alternatives) > 1:
        needs = f"one of {len(alternatives)} alternatives, of which the nearest is {needs}"
    if len(failing) < len(terms):
        needs += f" (failing: {quoted(','.join(failing), 200)})"
    raise Refusal(
        f"the image's {quoted(requirement.variable)[1:-1]} is not met: it needs {needs}, but {subject} has "
        f"{facts.describe()}",
        cure=f"Upgrade the driver, use an image made for this node, or {_BYPASS}",
        code="requirements.unmet",
    )


def _failing(terms: list[str], facts: Facts) -> list[str]:
    def holds(term: str) -> bool:
        try:
            return term_holds(term, facts)
        except ValueError:
            return False

    return [term for term in terms if not holds(term)]


def _distance(candidate: tuple[list[str], list[str]]) -> tuple[int, int, int]:
    """Ranks an alternative by its failing terms. Needing other hardware is worst, then needing an older driver."""
    failing = [term.lower() for term in candidate[1]]
    hardware = sum(not term.startswith(("cuda", "driver")) for term in failing)
    return hardware, sum("<" in term for term in failing), len(failing)
