"""One run of the benchmark, inside the sandbox."""

import contextlib
import functools
import itertools
import random
import statistics
from typing import NamedTuple

import prctl

from benchmarks import contenders, timing
from benchmarks.arms import GROUPS, MEMORY_CASE, Setup
from benchmarks.contenders import BARE, OURS, PEER
from gpu_runtime.node.holds import read_holds
from gpu_runtime.simulator import build_node
from tests.harness import images
from tests.harness.bundles import bind_mount
from tests.harness.caller import Caller
from tests.harness.fake_runc import build_fake_runc, read_handover
from tests.harness.specs import asking_for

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
        self._numbers, self._served = itertools.count(), set()
        self.volume = directory / "volume"
        self.volume.mkdir()

    def _new_path(self, kind):
        return self.directory / f"{kind}-{next(self._numbers)}"

    def _node(self, wanted):
        node = build_node(self._new_path("node"), profile=wanted.profile, gpu_count=wanted.gpus)
        node.set_delay(wanted.nvml_ms / 1000)
        return node

    def _image(self, libraries):
        root = self.directory / f"image-{libraries}"
        if not libraries:
            return images.build_debian_image(root)
        return images.add_libraries(images.copy_image(self.image(0), root), libraries)

    def _launcher(self, wanted, linker_cache, _cold):
        """A cold case has its own, so that it leaves the others' caches warm."""
        directory, node = self._new_path("ours"), self.node(wanted)
        launcher = contenders.install(
            directory, node, self.runc, packaged=wanted.packaged, linker_cache=linker_cache
        )
        if wanted.packaged and wanted not in self._served:
            self._served.add(wanted)
            contenders.serve(launcher, node)
        return launcher

    def _peer(self, node):
        return contenders.peer(self._new_path("peer"), self.node(node), self.runc, self.peer_program)

    def contender(self, setup, name):
        if name == OURS:
            launcher = self.launcher(setup.node, setup.linker_cache, setup.cold)
            return contenders.ours(launcher, self.runc, setup)
        return self.peer(setup.node) if name == PEER else contenders.bare(self.runc)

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
    seconds = {}
    # Other containers would slow every arm, so they run only while their own arms are timed.
    for others in sorted({setup.others for setup, _ in arms}):
        with _crowd(bench, others):
            seconds |= _time_arms(bench, [arm for arm in arms if arm[0].others == others], rounds)
    return Results(seconds, _peak_mib(bench))


@contextlib.contextmanager
def _crowd(bench, count):
    """Keeps that many containers running. Each has a hold, so `any` has them all to read."""
    setup = Setup(gpus=1, others=count)
    with contextlib.ExitStack() as running:
        for number in range(count):
            ours, env = bench.contender(setup, OURS), asking_for(str(4 + number % 4))
            directory, args = bench.directory / f"other-{number}", ["sleep", "1000000"]
            bundle = running.enter_context(timing.fresh_bundle(directory, bench.image(0), env=env, args=args))
            timing.call(ours, bundle, "run", "--detach", "--bundle", bundle.path, bundle.id)
            running.callback(timing.call, ours, bundle, "delete", "--force", bundle.id)
        if count and len(read_holds(str(bench.node(setup.node).root))) != count:
            raise timing.Failure("the other containers do not hold their GPUs")
        yield
    timing.reap_orphans()


def _time_arms(bench, arms, rounds):
    # Ours go twice: a new hard link changes the driver's ctimes, so the start after it searches for the files again.
    for setup, contender in (*arms, *(arm for arm in arms if arm[1].name == OURS)):
        _check_the_grant(bench, setup, contender)

    seconds = {(setup, contender.name): [] for setup, contender in arms}
    for _ in range(rounds):
        for setup, contender in random.sample(arms, len(arms)):
            with bench.bundle(setup, edit=contender.prepare) as bundle:
                seconds[setup, contender.name].append(timing.ACTIONS[setup.action](contender, bundle))
            timing.reap_orphans()
    return seconds


def _check_the_grant(bench, setup, contender):
    """A contender that did nothing would look fast. This untimed container also warms every cache."""
    script = f"gpus=$(ls /dev | grep -c '^nvidia[0-9]'); echo \"it has $gpus GPUs\"; [ $gpus = {setup.gpus} ]"
    if setup.gpus:
        script += " && ldconfig -p | grep -q libcuda.so.1 && probe dlopen libcuda.so.1"
    if setup.mig:
        script += " && [ $(ls /dev/nvidia-caps | wc -l) = 2 ]"
    if setup.libraries:
        script += f" && [ $(ldconfig -p | grep -c libfiller) = {setup.libraries} ]"
    with bench.bundle(setup, ["sh", "-c", script], contender.prepare) as bundle:
        timing.life(contender, bundle)


def _peak_mib(bench):
    """The wrapper's largest resident size up to its exec, which a tiny stand-in for runc reads."""
    setup, fake_runc = MEMORY_CASE.setup, build_fake_runc(bench.directory / "fake_runc")
    directory = bench.directory / "fake_runc_launcher"
    launcher = contenders.install(directory, bench.node(setup.node), fake_runc, packaged=True).path
    peaks = []
    for _ in range(2 + _MEMORY_SAMPLES):
        with bench.bundle(setup) as bundle:
            # A child's peak starts at its parent's size, so a small shell has to be the parent.
            through_a_shell = ("sh", "-c", '"$@"; exit', "sh")
            result = Caller().run(*through_a_shell, launcher, "create", "--bundle", bundle.path, bundle.id)
            peaks.append(read_handover(result).peak_kib / 1024)
    return max(peaks[2:])  # the first two starts filled the caches
