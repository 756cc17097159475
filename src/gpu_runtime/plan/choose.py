"""What `any` gets: the smallest free GPUs that will do, and among equals the best connected. It is pure."""

from __future__ import annotations

from gpu_runtime.node.model import Accelerator, Links, Node, accelerators_of
from gpu_runtime.plan.connected import Connections
from gpu_runtime.plan.select import requirement_subjects
from gpu_runtime.request.match import Match, Traits
from gpu_runtime.request.model import Requirement
from gpu_runtime.request.requirements import satisfying_alternative

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_GIB = 1024**3


def matching(node: Node, match: Match) -> list[Accelerator]:
    """Lists what the match allows and work can run on, whether or not it is free and in service."""
    return [one for one in accelerators_of(node.gpus) if one.is_usable and match.matches(traits_of(one))]


def traits_of(accelerator: Accelerator) -> Traits:
    gpu, mig = accelerator
    return Traits((mig or gpu).memory, gpu.name, gpu.compute_capability, mig.profile if mig else "")


def meeting(
    requirements: tuple[Requirement, ...], node: Node, accelerators: Sequence[Accelerator]
) -> list[Accelerator]:
    """Lists those that meet the image's requirements. Each kind of GPU is judged once: CUDA's are long."""
    facts = [next(iter(requirement_subjects(node, (one,)).values())) for one in accelerators]
    good = {
        kind
        for kind in set(facts)
        if all(satisfying_alternative(requirement, kind) is not None for requirement in requirements)
    }
    return [one for one, kind in zip(accelerators, facts, strict=True) if kind in good]


def choose(
    free: Sequence[Accelerator], count: int, links: Links, earlier: Sequence[str] = ()
) -> tuple[Accelerator, ...]:
    """Chooses `count` of the free ones, of which there must be enough. It keeps those with the `earlier` UUIDs."""
    chosen = [number for number, one in enumerate(free) if one.uuid in earlier][:count]
    # Cards of one model can differ by a few MiB, which must not outweigh their links.
    sizes = {
        number: round(traits_of(one).memory / _GIB) for number, one in enumerate(free) if number not in chosen
    }
    if len(chosen) < count:
        largest = sorted(sizes.values())[count - len(chosen) - 1]
        chosen += [number for number, size in sizes.items() if size < largest]
        equals = [number for number, size in sizes.items() if size == largest]
        chosen += Connections(free, links).best_set(equals, chosen, count - len(chosen))
    return tuple(free[number] for number in sorted(chosen))
