"""One run of the benchmark, inside the sandbox."""

import functools
import random
import statistics
from typing import NamedTuple

import prctl

from benchmarks import contenders, timing
from benchmarks.arms import GROUPS, MEMORY_CASE, Setup
from benchmarks.contenders import BARE, OURS, PEER
from gpu_runtime.simulator import build_node
from tests.harness import images
from tests.harness.bundles import bind_mount
from tests.harness.caller import Caller
from tests.harness.fake_runc import build_fake_runc, read_handover

_MEMORY_SAMPLES = 5


def _as_run_by(name, setup):
    return {BARE: setup.for_bare, OURS: setup, PEER: setup.for_peer}[name]


class Results(NamedTuple):
    seconds: dict[tuple[Setup, str], list[float]]  # by setup and contender, one value for each round
    peak_mib: float

    def medians_ms(self, setup):
        """By contender, for those that ran it."""
        samples = {name: self.seconds.get((_as_run_by(name, setup), name)) for name in (BARE, OURS, PEER)}
        return {name: 1000 * statistics.median(each) for name, each in samples.items() if each}


class Bench:
    """Nodes, images and installations, each made when it is first needed."""

    def __init__(self, directory, runc, peer):
        self.directory, self.runc, self.peer_program = directory, runc, peer
        self.node, self.image = functools.cache(self._node), functools.cache(self._image)
        self.launcher, self.peer = functools.cache(self._launcher), functools.cache(self._peer)
        self.volume = directory / "volume"
        self.volume.mkdir()

    def _node(self, gpus):
        return build_node(self.directory / f"node-{gpus}", profile="dgx-a100", gpu_count=gpus)

    def _image(self, libraries):
        root = self.directory / f"image-{libraries}"
        if not libraries:
            return images.build_debian_image(root)
        return images.add_libraries(images.copy_image(self.image(0), root), libraries)

    def _launcher(self, node_gpus, linker_cache, cold):
        # A cold case has its own, so that it leaves the others' caches warm.
        directory = self.directory / f"ours-{node_gpus}-{linker_cache}-{'cold' if cold else 'warm'}"
        return contenders.install(directory, self.node(node_gpus), self.runc, linker_cache)

    def _peer(self, node_gpus):
        directory = self.directory / f"peer-{node_gpus}"
        return contenders.peer(directory, self.node(node_gpus), self.runc, self.peer_program)

    def contender(self, setup, name):
        if name == OURS:
            launcher = self.launcher(setup.node_gpus, setup.linker_cache, setup.cold)
            return contenders.ours(launcher, self.runc, setup)
        return self.peer(setup.node_gpus) if name == PEER else contenders.bare(self.runc)

    def bundle(self, setup, args=("true",), edit=None):
        mounts = [bind_mount(self.volume, f"/mnt/{number}", "ro") for number in range(setup.mounts)]
        options = {"env": setup.env, "mounts": mounts, "args": args, "edit": edit}
        return timing.fresh_bundle(self.directory / "bundle", self.image(setup.libraries), **options)


def measure(directory, runc, peer, rounds, groups):
    prctl.set_child_subreaper(1)
    bench = Bench(directory, runc, peer)
    wanted = dict.fromkeys(
        (_as_run_by(name, case.setup), name)
        for group in groups
        for case in GROUPS[group]
        for name in (BARE, OURS, *([PEER] if peer else []))
    )
    arms = [(setup, bench.contender(setup, name)) for setup, name in wanted if setup]
    for setup, contender in arms:
        _check_the_grant(bench, setup, contender)

    seconds = {(setup, contender.name): [] for setup, contender in arms}
    for _ in range(rounds):
        for setup, contender in random.sample(arms, len(arms)):
            with bench.bundle(setup, edit=contender.prepare) as bundle:
                seconds[setup, contender.name].append(timing.ACTIONS[setup.action](contender, bundle))
            timing.reap_orphans()
    return Results(seconds, _peak_mib(bench))


def _check_the_grant(bench, setup, contender):
    """A contender that did nothing would look fast. This untimed container also warms every cache."""
    script = f"gpus=$(ls /dev | grep -c '^nvidia[0-9]'); echo \"it has $gpus GPUs\"; [ $gpus = {setup.gpus} ]"
    if setup.gpus:
        script += " && ldconfig -p | grep -q libcuda.so.1 && probe dlopen libcuda.so.1"
    if setup.libraries:
        script += f" && [ $(ldconfig -p | grep -c libfiller) = {setup.libraries} ]"
    with bench.bundle(setup, ["sh", "-c", script], contender.prepare) as bundle:
        timing.life(contender, bundle)


def _peak_mib(bench):
    """The wrapper's largest resident size up to its exec, which a tiny stand-in for runc reads."""
    setup, fake_runc = MEMORY_CASE.setup, build_fake_runc(bench.directory / "fake_runc")
    launcher = contenders.install(
        bench.directory / "fake_runc_launcher", bench.node(setup.node_gpus), fake_runc
    ).path
    peaks = []
    for _ in range(1 + _MEMORY_SAMPLES):
        with bench.bundle(setup) as bundle:
            # A child's peak starts at its parent's size, so a small shell has to be the parent.
            through_a_shell = ("sh", "-c", '"$@"; exit', "sh")
            result = Caller().run(*through_a_shell, launcher, "create", "--bundle", bundle.path, bundle.id)
            peaks.append(read_handover(result).peak_kib / 1024)
    return max(peaks[1:])  # the first start was cold
