"""Every path that we use in an image, as every kind of trap, by every way in.

The paths are not listed here. They are those that a start is seen to resolve or to write, so a new one is
covered as soon as the code uses it.
"""

import contextlib
import json
import os
import shutil
import stat
import uuid
from pathlib import Path

import pytest

from gpu_runtime.container import live
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.machine import GLIBC_LOADER, MUSL_LOADER, MUSL_PATH_FILE
from gpu_runtime.simulator import build_node
from tests.harness import kernel
from tests.harness.bundles import Bundle, bind_mount, create_bundle
from tests.harness.compiler import compile_library
from tests.harness.forked_start import cdi_edit, held_namespace, mounts_of, rehearse
from tests.harness.hostile import TRAPS, Swapper, Watch, plant, vacate
from tests.harness.image_kinds import COMPAT_DIRECTORY, add_compat_library, add_driver_library
from tests.harness.images import LIBRARY_DIRECTORY, update_linker_cache
from tests.harness.launchers import install_launcher
from tests.harness.specs import asking_for, tmpfs
from tests.harness.ways_in import CDI_HOOKS, CONTAINER_CLI, OUR_WAYS

# Every way in prepares the rootfs with the same function, so one of them is enough for `merge` and `auto`.
# NVIDIA's hooks find the driver's libraries in a way of their own.
ROUTES = [
    *((way, "ldconfig") for way in (*OUR_WAYS, CONTAINER_CLI, CDI_HOOKS)),
    ("wrapper", "merge"),
    ("wrapper", "auto"),
    (CDI_HOOKS, "merge"),
]
HWCAPS_COPY = f"{LIBRARY_DIRECTORY}/glibc-hwcaps/x86-64-v2/libcuda.so.1"
DROP_IN = "/etc/ld.so.conf.d/00-0-gpu-runtime.conf"
# ldconfig reads these to the end, and so may have to be stopped.
CONF_FILES = (DROP_IN, "/etc/ld.so.conf.d/image.conf", "/etc/ld.so.conf.d/00-0-cuda-compat.conf")
# A trap at one of these may end a start, or change its course, so that others would go unvisited.
ALONE = (
    "/etc",
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/ld.so.conf.d",
    *CONF_FILES,
    MUSL_PATH_FILE,
    "/usr",
    "/usr/lib",
    HWCAPS_COPY,
    "/dev",
    "/proc",
)


class Lab:
    """A node, and a small image that takes us down every branch: compat, hwcaps, musl, an earlier grant."""

    def __init__(self, directory, image, fake_runc):
        self.directory, self.fake_runc = directory, fake_runc
        self.node = build_node(directory / "node", profile="dgx-a100")
        (self.node.root / "tmp/nvidia-mps").mkdir(parents=True, exist_ok=True)
        self.launcher = install_launcher(directory / "launcher", self.node, fake_runc)
        self.watch = Watch()
        self.canary = directory / "canary"
        self.volume = directory / "volume"
        compile_library(self.volume / "libvolume.so.1", "libvolume.so.1")
        (self.volume / "libcuda.so.1").write_text("the user's")
        template = create_bundle(directory, image, env=asking_for("0", "all"), edit=cdi_edit(self.node))
        template.release()
        self._spec = template.spec
        self._configs = {}
        self._on_disk = _within_filesystem(directory)
        self.mounted = []  # the sources of the last start's mounts
        self._files = _read_tree(_build_image(directory / "image"))
        # `auto` would give that image up at first sight, and look at none of its libraries.
        self._tidy_files = _read_tree(_tidy(directory / "image"))
        self._paths_of = {}
        self.paths = self._survey()
        # Whatever a link leads to is there on the host, and looks just like the image's own.
        _write_tree(self.canary, self._files)
        for name in sorted(self.paths):
            if not os.path.lexists(self.canary / name[1:]):
                (self.canary / name[1:]).mkdir(parents=True)
        self.watch.tree(self.canary)

    @contextlib.contextmanager
    def bundle(self, linker_cache="ldconfig", mounts=()):
        name = f"c{uuid.uuid4().hex[:12]}"
        bundle = Bundle(name, self.directory / name, None)
        bundle.path.mkdir()
        kernel.mount("tmpfs", bundle.path)
        try:
            bundle.rootfs.mkdir()
            kernel.mount("tmpfs", bundle.rootfs)
            _write_tree(bundle.rootfs, self._tidy_files if linker_cache == "auto" else self._files)
            # A volume of libraries takes ldconfig, whatever the setting.
            volume = bind_mount(self.volume, "/opt/volume" if linker_cache == "ldconfig" else "/data")
            spec = self._spec | {"mounts": [*self._spec["mounts"], volume, *mounts]}
            bundle.config.write_text(json.dumps(spec))
            yield bundle
        finally:
            kernel.unmount(bundle.path)

    def start(self, way, bundle, linker_cache="ldconfig", timeout=30, **options):
        """The refusal or None, once it is clear that nothing outside the rootfs was used or exposed."""
        launcher = self._configured(linker_cache, timeout)
        if way == "wrapper":
            before = bundle.spec["mounts"]
            refusal = rehearse(way, launcher, self.fake_runc, bundle, **options)
            self.mounted = [mount["source"] for mount in bundle.spec["mounts"] if mount not in before]
            for source in self.mounted:
                assert source.startswith((f"{self.node.root}/", f"{bundle.path}/.gpu-runtime/"))
        else:
            with held_namespace(bundle, self.node.root / "proc/driver" if way == CDI_HOOKS else None) as pid:
                before = mounts_of(pid)
                refusal = rehearse(way, launcher, self.fake_runc, bundle, pid, **options)
                after = mounts_of(pid)
            self.mounted = [after[number][0] for number in after.keys() - before.keys()]
            for number, (shown, point, flags) in after.items():
                if number in before:
                    assert flags == before[number][2], f"the mount on {point} was changed"
                else:
                    assert point.startswith(f"{bundle.rootfs}/")
                    assert "/node/" in shown or not shown.startswith(self._on_disk)
        assert self.watch.used() == set()
        return refusal

    def groups(self, way):
        """Paths of one depth cannot hide each other, so they share an image."""
        if way == CDI_HOOKS:
            # Each of these hooks has one job, and refuses when it cannot do it.
            return [[name] for name in sorted(self._paths_of[way])]
        by_depth = {}
        for name in sorted(self.paths.difference(ALONE)):
            by_depth.setdefault(name.count("/"), []).append(name)
        return [*([name] for name in ALONE), *by_depth.values()]

    def _configured(self, linker_cache, timeout):
        if (linker_cache, timeout) not in self._configs:
            launcher = self.launcher._replace(directory=self.directory / f"{linker_cache}-{timeout}")
            launcher.directory.mkdir()
            launcher.config.write_text(self.launcher.config.read_text())
            settings = {"linker-cache": linker_cache, "ldconfig-timeout": timeout}
            launcher.configure(settings | {"state-dir": str(launcher.state_dir)})
            self._configs[linker_cache, timeout] = launcher
        return self._configs[linker_cache, timeout]

    def _survey(self):
        record = self.directory / "resolved"
        walk = Root._walk

        def spy():
            def recording_walk(root, path, **options):
                if root.path == str(bundle.rootfs):
                    with open(record, "a") as file:
                        print(path, file=file)
                return walk(root, path, **options)

            Root._walk = recording_walk

        found = set()
        for way, linker_cache in ROUTES:
            with self.bundle(linker_cache) as bundle:
                assert self.start(way, bundle, linker_cache, first=spy) is None
                written = _read_tree(bundle.rootfs)
                found.update(f"/{name}" for name in written)
                changed = [f"/{name}" for name, now in written.items() if now != self._files.get(name, ...)]
                if DROP_IN[1:] not in self._files:
                    # From here on the image is one that was committed from a GPU container.
                    self._files = written
            used = [*record.read_text().splitlines(), *changed]
            record.unlink()
            reached = _in_image(str(name) for path in used for name in (path, *Path(path).parents))
            self._paths_of[way] = self._paths_of.get(way, set()) | reached
            found |= self._paths_of[way]
        return _in_image(found)


def _in_image(names):
    """What is below these is on mounts that the runtime or we make, where an image can put nothing."""
    return {
        name
        for name in names
        if name != "/" and not name.startswith(("/dev/", "/proc/", "/usr/lib/nvidia-host/"))
    }


def _build_image(root):
    texts = {
        "/etc/debian_version": "12.0\n",
        "/etc/ld.so.conf": "/opt/tools\ninclude /etc/ld.so.conf.d/*.conf\n",
        CONF_FILES[1]: "/opt/volume\n",
        MUSL_PATH_FILE: "/lib\n",
        MUSL_LOADER: "",
        GLIBC_LOADER: "",
    }
    for name, text in texts.items():
        (root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        (root / name[1:]).write_text(text)
    for name in ("data", "dev", "opt/volume", "proc", "run", "tmp", "var/run"):
        (root / name).mkdir(parents=True)
    add_compat_library(root, "999.1.2")
    add_driver_library(root, HWCAPS_COPY, "libcuda.so.1", "470.1.2")
    update_linker_cache(root)
    compile_library(root / "opt/tools/libtool.so.1.2", "libtool.so.1")
    return root


def _tidy(root):
    shutil.rmtree((root / HWCAPS_COPY[1:]).parents[1])
    update_linker_cache(root)
    return root


def _within_filesystem(path):
    """What mountinfo would call `path`, were it the source of a mount."""
    kernel.bind(path, path)
    try:
        return next(shown for shown, point, _ in mounts_of("self").values() if point == str(path))
    finally:
        kernel.unmount(path)


def _read_tree(top):
    """By relative path, parents first: a file's bytes, a link's target, or None for a directory."""
    files = {}
    for path in sorted(top.rglob("*")):
        mode = path.lstat().st_mode
        content = (
            os.readlink(path) if stat.S_ISLNK(mode) else None if stat.S_ISDIR(mode) else path.read_bytes()
        )
        files[str(path.relative_to(top))] = content
    return files


def _write_tree(top, files):
    top.mkdir(exist_ok=True)
    for name, content in files.items():
        path = f"{top}/{name}"
        if content is None:
            os.mkdir(path)
        elif isinstance(content, str):
            os.symlink(content, path)
        else:
            Path(path).write_bytes(content)


@pytest.fixture(scope="module")
def lab(in_sandbox, session_dir, image, fake_runc):
    directory = session_dir / "lab"
    directory.mkdir()
    lab = Lab(directory, image, fake_runc)
    yield lab
    lab.watch.close()


def cases(all_cases, *quick):
    """Marks all but the `quick` cases as exhaustive."""
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.exhaustive) for case in all_cases]


def timeout_for(names, trap):
    if names[0] in CONF_FILES and trap in ("fifo", "huge", "swap"):
        return 0.2
    # A swap can put a FIFO before ldconfig at any path that we had found to be a file.
    return 2 if trap == "swap" else 30


def test_the_survey_finds_what_we_read_and_what_we_write(lab):
    assert lab.paths >= {
        *ALONE,
        "/etc/debian_version",
        "/etc/vulkan/icd.d/nvidia_icd.json",
        "/opt/tools/libtool.so.1",
        "/opt/volume",
        "/usr/bin/nvidia-smi",
        "/usr/lib/nvidia-host",
        "/var/run/nvidia-persistenced/socket",
        f"{COMPAT_DIRECTORY}/libcuda.so.999.1.2",
        "/tmp/nvidia-mps",
        f"{LIBRARY_DIRECTORY}/libcuda.so.1",
    }


def test_with_no_trap_auto_takes_every_check_and_merges(lab):
    with lab.bundle("auto") as bundle:
        assert lab.start("wrapper", bundle, "auto") is None
        grants = [record for record in lab.launcher.records() if record["event"] == "grant"]
        assert grants[-1]["linker_cache"]["method"] == "merge"


def test_nvidias_hooks_are_rehearsed_as_far_as_their_mount(lab):
    with lab.bundle() as bundle:
        assert lab.start(CDI_HOOKS, bundle) is None
        assert len(lab.mounted) == 1


@pytest.mark.parametrize("trap", ["link-out", "link-up", "fifo", "device"])
def test_the_watch_notices_a_trap_that_is_sprung(lab, trap):
    with lab.bundle() as bundle:
        path = plant(bundle.rootfs, "/etc/ld.so.conf", trap, lab.canary)
        lab.watch.opening(path)

        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

        assert lab.watch.used() == {str(path.resolve())}


@pytest.mark.parametrize(
    ("way", "linker_cache", "trap"),
    cases(
        [(*route, trap) for route in ROUTES for trap in TRAPS],
        ("wrapper", "auto", "link-out"),
        ("wrapper", "ldconfig", "fifo"),
        ("prestart", "ldconfig", "link-up"),
        (CDI_HOOKS, "ldconfig", "link-out"),
    ),
)
@pytest.mark.matrix
def test_a_trap_at_any_path_is_harmless(lab, way, linker_cache, trap):
    for names in lab.groups(way):
        print(names)
        with lab.bundle(linker_cache) as bundle:
            for name in names:
                path = plant(bundle.rootfs, name, trap, lab.canary)
                if trap in ("fifo", "device"):
                    lab.watch.opening(path)

            refusal = lab.start(way, bundle, linker_cache, timeout_for(names, trap))

            # A refusal for one path of many would have spared the others their turn.
            assert refusal is None or len(names) == 1, refusal


@pytest.mark.parametrize(("way", "linker_cache"), cases(ROUTES, ("cdi", "ldconfig")))
def test_swapping_any_path_while_we_work_is_harmless(lab, way, linker_cache):
    for names in lab.groups(way):
        print(names)
        with lab.bundle(linker_cache) as bundle:
            swapper = Swapper(bundle.rootfs, names, lab.canary, lab.watch)

            lab.start(way, bundle, linker_cache, timeout_for(names, "swap"), meanwhile=swapper)

            assert swapper.swaps


@pytest.mark.parametrize(("trap",), cases([(trap,) for trap in TRAPS], ("link-out",)))
def test_a_trap_at_the_second_choice_of_driver_directory_is_harmless(lab, trap):
    for way in OUR_WAYS:
        with lab.bundle(mounts=[tmpfs("/usr/lib/nvidia-host" if way != "cdi" else "/usr/lib")]) as bundle:
            path = plant(bundle.rootfs, "/.nvidia-host", trap, lab.canary)

            assert lab.start(way, bundle) is None
            assert stat.S_ISDIR(path.lstat().st_mode)


@pytest.mark.parametrize("way", ["prestart", "cdi"])
@pytest.mark.parametrize("how", ["link", "rename"])
def test_a_volume_put_in_place_of_the_driver_directory_is_not_written(lab, way, how):
    inside = live.inside

    def swap_then_enter(*arguments):
        path = vacate(bundle.rootfs, "/usr/lib/nvidia-host")
        if how == "link":
            path.symlink_to("/opt/volume")
        else:
            (bundle.rootfs / "opt/volume").rename(path)
        inside(*arguments)

    before = _read_tree(lab.volume)
    with lab.bundle() as bundle:
        lab.start(way, bundle, first=lambda: setattr(live, "inside", swap_then_enter))

    assert _read_tree(lab.volume) == before


@pytest.mark.parametrize("way", OUR_WAYS)
@pytest.mark.parametrize("target", ["/", "/dev", "/proc/self", "/sys/fs"])
def test_the_writable_mps_directory_does_not_follow_a_link(lab, way, target):
    with lab.bundle() as bundle:
        vacate(bundle.rootfs, "/tmp/nvidia-mps").symlink_to(target)

        assert lab.start(way, bundle) is None
        assert not [source for source in lab.mounted if source.endswith("nvidia-mps")]


@pytest.mark.parametrize("target", ["/dev", "/proc/self", "/sys/fs"])
def test_a_link_in_a_volume_does_not_lead_a_hooks_mount_over_the_kernels_files(lab, workdir, target):
    # Docker fills an image's VOLUME from the image, links and all.
    (workdir / "nvidia-mps").symlink_to(target)

    with lab.bundle(mounts=[bind_mount(workdir, "/tmp")]) as bundle:
        assert "/tmp/nvidia-mps leads into" in lab.start("prestart", bundle)


@pytest.mark.parametrize("way", ["wrapper", CDI_HOOKS])
def test_a_name_from_the_image_cannot_forge_a_message(lab, way):
    with lab.bundle() as bundle:
        # Its SONAME is a byte too long for a link's name, and the refusal names that link.
        (bundle.rootfs / "etc/ld.so.conf").write_text("/opt/tool\n")
        soname = "libtool.so.2.\x1b[2J\nforged".ljust(256, "x")
        compile_library(bundle.rootfs / "opt/tool/libtool.so.2.1", soname)

        assert "forged" in lab.start(way, bundle)
