"""`linker-cache: auto`, judged by real ldconfig and the real loader.

GPU_RUNTIME_TEST_IMAGES sets how many random images the exhaustive run tries.
"""

import json
import os
import platform
import random
import shutil
import subprocess

import pytest

from gpu_runtime.base import limits
from gpu_runtime.container.inspect import inspect_image
from gpu_runtime.container.linker.freshness import why_stale
from gpu_runtime.container.linker.library_dirs import make_soname_links
from gpu_runtime.linux import ldcache
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.machine import CACHE_FLAGS
from tests.harness import image_kinds, kernel
from tests.harness.compiler import compile_library
from tests.harness.images import LIBRARY_DIRECTORY, copy_image, update_linker_cache
from tests.harness.inspection import assert_driver_works, driver_version
from tests.harness.runtimes import find_program
from tests.harness.specs import asking_for
from tests.harness.ways_in import BY_OUR_WAYS, by_container_cli, publish_cdi_spec, take_nvidias_names

LDCONFIG = find_program("ldconfig.real") or find_program("ldconfig")
PLACEHOLDER = "lib" + "N" * 40
DRIVER = ldcache.Entry("libcuda.so.1", "/usr/lib/nvidia-host/libcuda.so.1", CACHE_FLAGS[64], 0)
DIRECTORIES = ("/opt/a", "/opt/b", "/opt/c", "/opt/linked", LIBRARY_DIRECTORY, "/usr/lib")
SUBDIRECTORIES = ("glibc-hwcaps/x86-64-v2", "tls", "x86_64", "tls/x86_64", "plugins")
STEMS = ("liba", "libb", "libc3", "libé")
CONF_FILES = ("ld.so.conf.d/1.conf", "ld.so.conf.d/Z.conf", "ld.so.conf.d/.a.conf", "ld.so.conf.d/a.txt")
CONF_LINES = (
    "{}",
    "  {}/ # why",
    "{}\r",
    "#{}",
    "{}=libc6",
    "include more",
    "include\t/etc/mor? /etc/none",
    "hwcap 0 x",
)


@pytest.fixture(scope="module")
def templates(tmp_path_factory, build_tools):
    """A library of each word size, whose SONAME can be overwritten."""
    directory = tmp_path_factory.mktemp("templates")
    found = {64: compile_library(directory / "64", PLACEHOLDER).read_bytes()}
    if platform.machine() == "x86_64":
        flags = ["-m32", "-shared", "-nostdlib", f"-Wl,-soname,{PLACEHOLDER}", "-o", directory / "32"]
        subprocess.run(["cc", *flags, "-x", "c", "/dev/null"], check=True)
        found[32] = (directory / "32").read_bytes()
    return found


class Tree:
    """A root filesystem with the loader and the probe, in which libraries come and go."""

    def __init__(self, root, image, templates):
        self.root, self.templates = root, templates
        skipped = shutil.ignore_patterns("bin", "sbin")
        shutil.copytree(image, root, symlinks=True, ignore=skipped)
        shutil.copy(image / "usr/bin/probe", root)
        for name in ("a", "b", "c"):
            (root / "opt" / name).mkdir(parents=True)
        self.link("/opt/linked", "/opt/c")
        self.write("/etc/ld.so.conf.d/opt.conf", "/opt/a\n/opt/b\n")

    def _cleared(self, path):
        place = self.root / path.replace("/opt/linked/", "/opt/c/")[1:]
        place.parent.mkdir(parents=True, exist_ok=True)
        place.unlink(missing_ok=True)
        return place

    def remove(self, path):
        self._cleared(path)

    def write(self, path, text):
        self._cleared(path).write_text(text)

    def link(self, path, target):
        self._cleared(path).symlink_to(target)

    def library(self, path, soname, bits=64):
        name = soname.encode().ljust(len(PLACEHOLDER), b"\0")
        template = self.templates.get(bits, self.templates[64])
        self._cleared(path).write_bytes(template.replace(PLACEHOLDER.encode(), name))

    def has(self, path):
        return os.path.lexists(self.root / path.replace("/opt/linked/", "/opt/c/")[1:])

    def index(self):
        """Runs ldconfig, long enough ago for any later change to have a later time."""
        update_linker_cache(self.root)
        self.flatten_times()

    def flatten_times(self):
        """As a reproducible build does."""
        for directory, _, _ in os.walk(self.root):
            os.utime(directory, (0, 0))
        os.utime(self.root / "etc/ld.so.cache", (0, 0))

    def why_stale(self):
        with Root(str(self.root)) as root:
            return why_stale(root, inspect_image(root, [], {}), (), {DRIVER.path: 64})

    def loads(self, names):
        """By name, the file that the real loader picks, if it finds one."""
        script = 'root=$1; shift; for name; do chroot "$root" /probe dlopen "$name" 2>/dev/null | grep ^/ || echo; done'
        lines = subprocess.check_output(["sh", "-c", script, "sh", self.root, *names], text=True).splitlines()
        return {name: path for name, path in zip(names, lines, strict=True) if path}

    def entries(self):
        return ldcache.read_entries((self.root / "etc/ld.so.cache").read_bytes())


@pytest.fixture
def tree(in_sandbox, image, workdir, templates):
    tree = Tree(workdir / "tree", image, templates)
    tree.library("/opt/a/liba.so.1.0", "liba.so.1")
    tree.library("/opt/b/libb.so.1.0", "libb.so.1")
    tree.index()
    return tree


def change_at_random(tree, choose, *, only_new_names):
    """Makes one change. With `only_new_names`, no library becomes another, which only file times would betray."""
    directory, stem = choose.choice(DIRECTORIES), choose.choice(STEMS)
    if choose.random() < 0.06:
        directory += "/" + choose.choice(SUBDIRECTORIES)
    soname = stem + choose.choice([".so.1", ".so.1", ".so.2", ".so.1.1", ".so"])
    name = choose.choice(
        [soname, f"{soname}.0", f"{soname}.9", f"{soname}.10", f"{stem}-impl.so", f"{stem}.so.1.1"]
    )
    path, link = f"{directory}/{name}", f"{directory}/{choose.choice([soname, stem + '.so'])}"
    kind = choose.choice(["library"] * 4 + ["link", "link", "script", "remove", "conf", "conf"])
    if kind == "conf":
        lines = [
            choose.choice(CONF_LINES[:3] * 5 + CONF_LINES).format(choose.choice(DIRECTORIES)) for _ in "ab"
        ]
        tree.write(f"/etc/{choose.choice(CONF_FILES)}", "\n".join(lines))
        tree.write("/etc/ld.so.conf.d/more", choose.choice(DIRECTORIES))
    elif kind == "remove":
        present = [entry.path for entry in tree.entries() if entry.name.startswith(STEMS)] or [path]
        tree.remove(choose.choice(present) + choose.choice(["", ".0", ".9"]))
    elif only_new_names and tree.has(link if kind == "link" else path):
        return
    elif kind == "library":
        tree.library(path, choose.choice([soname] * 7 + [""]) or name, choose.choice([64] * 5 + [32]))
    elif kind == "script":
        tree.write(path, "/* GNU ld script */\nGROUP ( libc.so.6 )\n" * 3)
    elif link != path:
        tree.link(link, choose.choice([name, f"{choose.choice(DIRECTORIES)}/{name}"]))


def check_random_image(tree, seed):
    """Says whether `auto` would merge. If so, the loader must find all that it finds after real ldconfig."""
    choose = random.Random(seed)
    for _ in range(choose.randint(3, 14)):
        change_at_random(tree, choose, only_new_names=False)
    tree.index()
    hides_times = choose.random() < 0.5
    for _ in range(choose.choice([0, 1, 1, 1, 2, 3])):
        change_at_random(tree, choose, only_new_names=hides_times)
    if hides_times:
        tree.flatten_times()
    if tree.why_stale():
        return False

    cache = tree.root / "etc/ld.so.cache"
    merged_cache = ldcache.merge_entries(cache.read_bytes(), [DRIVER])
    merged = {(entry.name, entry.flags) for entry in ldcache.read_entries(merged_cache)}
    # With -X, as `linker-cache: ldconfig` runs it, the very same files are picked.
    subprocess.run([LDCONFIG, "-X", "-i", "-r", tree.root], check=True, capture_output=True)
    names = sorted({entry.name for entry in tree.entries() if entry.name.startswith(STEMS)})
    after_scan = tree.loads(names)
    cache.write_bytes(merged_cache)
    after_merge = tree.loads(names)
    assert after_scan.items() <= after_merge.items(), f"seed {seed}"
    # A full run also moves links on to newer files, and finds nothing more.
    subprocess.run([LDCONFIG, "-i", "-r", tree.root], check=True, capture_output=True)
    assert {(entry.name, entry.flags) for entry in tree.entries()} <= merged, f"seed {seed}"
    assert tree.loads(names).keys() <= after_merge.keys(), f"seed {seed}"
    return True


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(30), id="quick"),
        pytest.param(
            range(30, 30 + int(os.environ.get("GPU_RUNTIME_TEST_IMAGES", "300"))),
            id="long",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_merge_never_loses_a_library(in_sandbox, image, workdir, templates, seeds):
    merges = 0
    for seed in seeds:
        merges += check_random_image(Tree(workdir / "random", image, templates), seed)
        shutil.rmtree(workdir / "random")
    print(f"{merges} of {len(seeds)} merged")
    assert len(seeds) / 5 < merges < len(seeds) * 4 / 5, "both outcomes should be tried"


def upgrade_without_link(tree):
    tree.remove("/opt/a/liba.so.1.0")
    tree.library("/opt/a/liba.so.1.5", "liba.so.1")


def add_in_earlier_directory(tree):
    tree.library("/opt/a/libb.so.1", "libb.so.1")


def swap_directories(tree):
    add_in_earlier_directory(tree)
    tree.index()
    tree.write("/etc/ld.so.conf.d/opt.conf", "/opt/b\n/opt/a\n")


def kill_the_winner(tree):
    tree.library("/opt/b/liba.so.1", "liba.so.1")
    tree.index()
    tree.remove("/opt/a/liba.so.1.0")


def add_directory(tree):
    tree.library("/opt/c/libnew.so.1", "libnew.so.1")
    tree.write("/etc/ld.so.conf.d/new.conf", "/opt/linked\n")


STALE = {
    "a new library": (lambda tree: tree.library("/opt/a/libnew.so.1", "libnew.so.1"), "lacks '/opt/a/libnew.so.1'"),
    "in a trusted directory": (lambda tree: tree.library("/usr/lib/libnew.so", "libnew.so"), "lacks"),
    "in the host's trusted directory": (lambda tree: tree.library("/usr/lib64/libnew.so", "libnew.so"), "lacks"),
    "of 32 bits": (lambda tree: tree.library("/opt/b/liba.so.1", "liba.so.1", 32), "lacks"),
    "named like a listed one": (lambda tree: tree.library("/opt/a/liba.so.1.1", "liba.so.1.1"), "lacks"),
    "a new link for linking": (lambda tree: tree.link("/opt/a/liba.so", "liba.so.1"), "lacks"),
    "a link that awaits the driver": (lambda tree: tree.link("/opt/a/libcuda.so", DRIVER.path), "driver"),
    "a missing link": (lambda tree: tree.remove("/opt/a/liba.so.1"), "missing"),
    "a dead link": (upgrade_without_link, "is broken"),
    "an earlier namesake": (add_in_earlier_directory, "lacks"),
    "another order": (swap_directories, "prefers another"),
    "a dead namesake": (kill_the_winner, "no library"),
    "a new directory, through a link": (add_directory, "lacks '/opt/c/libnew.so.1'"),
    "a dropped directory": (lambda tree: tree.write("/etc/ld.so.conf.d/opt.conf", "/opt/a"), "would not search"),
    "hwcaps": (lambda tree: tree.library("/opt/a/glibc-hwcaps/v2/liba.so.1", "liba.so.1"), "processors"),
    "old hwcaps": (lambda tree: tree.library("/opt/a/tls/liba.so.1", "liba.so.1"), "processors"),
    "an include loop": (lambda tree: tree.write("/etc/ld.so.conf", "include ld.so.conf"), "more than 256 files"),
    "an odd pattern": (lambda tree: tree.write("/etc/ld.so.conf", "include /e*/x"), "unusual pattern"),
    "a BOM": (lambda tree: tree.write("/etc/ld.so.conf", "\ufeff/opt/a"), "unusual line"),
    "a FIFO": (lambda tree: os.mkfifo(tree.root / "etc/ld.so.conf.d/f.conf"), "not a regular file"),
    "no cache": (lambda tree: tree.write("/etc/ld.so.cache", ""), "not a glibc linker cache"),
}  # fmt: skip
FRESH = {
    "a linker script": lambda tree: tree.write("/opt/a/liba.so", "GROUP ( liba.so.1 )"),
    "a dead link for linking": lambda tree: tree.link("/opt/a/libgone.so", "libgone.so.1"),
    "a FIFO": lambda tree: os.mkfifo(tree.root / "opt/a/libpipe.so"),
    "a link loop": lambda tree: tree.link("/opt/a/libloop.so", "libloop.so"),
    "a link to a file that only the host has": lambda tree: tree.link("/opt/a/libout.so", "../" * 20 + "proc/self/exe"),
    "an archive": lambda tree: tree.write("/opt/a/liba.a", "!<arch>"),
    "an older version": lambda tree: tree.library("/opt/a/liba-0.9.so", "liba.so.1"),
    "a later namesake": lambda tree: tree.library("/opt/b/liba.so.1", "liba.so.1"),
    "a baked-in driver": lambda tree: tree.library("/opt/a/libcuda.so.470.1", "libcuda.so.1"),
    "an earlier grant's link": lambda tree: tree.link("/usr/lib/libcuda.so.1", DRIVER.path),
    "an empty tls": lambda tree: (tree.root / "opt/a/tls").mkdir(),
    "a directory that is not there": lambda tree: tree.write("/etc/ld.so.conf.d/n.conf", "/usr/local/nvidia/lib\r\n"),
}  # fmt: skip


@pytest.mark.parametrize("case", STALE)
def test_a_stale_cache_is_told_without_file_times(tree, case):
    if case == "of 32 bits" and 32 not in tree.templates:
        pytest.skip("only x86 has a compiler for 32 bits")
    change, words = STALE[case]
    change(tree)
    tree.flatten_times()
    assert words in tree.why_stale()


def test_what_ldconfig_would_pass_over_leaves_the_cache_fresh(tree):
    for case, change in FRESH.items():
        change(tree)
        assert tree.why_stale() is None, case
        tree.flatten_times()
        assert tree.why_stale() is None, case


def test_in_a_newer_directory_every_library_is_opened(tree):
    tree.library("/opt/a/liba.so.1.0", "libother.so.1")
    assert "is not the library that the cache lists" in tree.why_stale()


def test_a_large_directory_is_judged_by_its_names_unless_it_is_newer(tree):
    for number in range(limits.LINKER_CHECKED_FILES):
        tree.library(f"/opt/a/libmany{number}.so.1.0", f"libmany{number}.so.1")
    tree.index()
    assert tree.why_stale() is None
    upgrade_without_link(tree)
    assert f"more than {limits.LINKER_CHECKED_FILES} libraries" in tree.why_stale()
    tree.library("/opt/a/liba.so.1.6", "liba.so.1.6")
    tree.flatten_times()
    assert "lacks" in tree.why_stale()


def test_in_a_large_directory_only_a_mere_alias_goes_unopened(tree):
    for number in range(limits.LINKER_CHECKED_FILES + 1):
        tree.library(f"/opt/a/libmany{number}.so.1.0", f"libmany{number}.so.1")
        tree.link(f"/opt/a/libalias{number}.so", f"libmany{number}.so.1")
    tree.library("/opt/c/libnew.so.1", "libnew.so.1")
    tree.index()
    assert tree.why_stale() is None
    for name, target in {"libmany1.so": "libmany1.so.1", "libfar.so": "../c/libnew.so.1"}.items():
        tree.link(f"/opt/a/{name}", target)
        tree.flatten_times()
        assert f"lacks '/opt/a/{name}'" in tree.why_stale()
        tree.remove(f"/opt/a/{name}")


def test_links_are_made_as_ldconfig_makes_them(tree, workdir):
    upgrade_without_link(tree)
    tree.library("/opt/a/liba.so.1.10", "liba.so.1")
    tree.library("/opt/b/libimplementation.so", "libinterface.so.3")
    theirs = copy_image(tree.root, workdir / "theirs")
    update_linker_cache(theirs)

    with Root(str(tree.root)) as root:
        make_soname_links(root, inspect_image(root, [], {}), (theirs / "etc/ld.so.cache").read_bytes())

    for link in ("opt/a/liba.so.1", "opt/b/libinterface.so.3"):
        assert os.readlink(tree.root / link) == os.readlink(theirs / link)


@pytest.fixture
def cuda_image(image, workdir):
    """As NVIDIA lays its images out: one directory under two names, two that are missing, and compat libraries."""
    root = copy_image(image, workdir / "cuda")
    libraries = "/usr/local/cuda-12.4/targets/x86_64-linux/lib"
    image_kinds.add_driver_library(root, f"{libraries}/libcudart.so.12.4.127", "libcudart.so.12", "own")
    (root / "usr/local/cuda").symlink_to("cuda-12.4")
    image_kinds.add_compat_library(root, "999.1.2")
    names = (libraries.replace("-12.4", ""), libraries, "/usr/local/nvidia/lib", "/usr/local/nvidia/lib64")
    (root / "etc/ld.so.conf.d/000_cuda.conf").write_text("\n".join(names))
    update_linker_cache(root)
    return root


def last_choice(launcher):
    records = map(json.loads, launcher.log_file.read_text().splitlines())
    return [record["linker_cache"] for record in records if record.get("linker_cache")][-1]


@pytest.mark.private
@pytest.mark.parametrize(
    "by_way", [*BY_OUR_WAYS, pytest.param(by_container_cli, marks=pytest.mark.exhaustive)]
)
@pytest.mark.matrix
def test_each_way_in_merges_until_the_cache_is_stale(launcher, runtime, run_container, cuda_image, by_way):
    if by_way is by_container_cli:
        take_nvidias_names(launcher)
    else:
        publish_cdi_spec(launcher)

    container = run_container(image=cuda_image, **by_way(launcher, runtime, "0"))
    assert container.dlopen("libcudart.so.12") and container.dlopen("libnvidia-ml.so.1")
    assert last_choice(launcher)["method"] == "merge"

    late = copy_image(cuda_image, cuda_image.with_name("late"))
    compile_library(late / "usr/local/cuda/targets/x86_64-linux/lib/liblate.so.1.2", "liblate.so.1")
    assert run_container(image=late, **by_way(launcher, runtime, "0")).dlopen("liblate.so.1")
    assert last_choice(launcher)["method"] == "ldconfig"
    assert "liblate.so.1.2" in last_choice(launcher)["reason"]


@pytest.mark.rootless
def test_a_rootless_start_runs_ldconfig_for_a_stale_cache(node, run_container, image, workdir):
    late = copy_image(image, workdir / "late")
    compile_library(late / "usr/lib/liblate.so.1", "liblate.so.1")

    container = run_container(image=late, env=asking_for("0"))

    assert "liblate.so.1" in container.sh("ldconfig -p")
    assert driver_version(container) == node.driver_version


def test_explain_and_the_log_agree_and_a_restart_merges_too(fake_runc_launcher, make_bundle, cuda_image):
    bundle = make_bundle(image=cuda_image, env=asking_for("0", "all"))
    for _ in ("first", "again"):
        explained = json.loads(fake_runc_launcher.ctl("explain", "--bundle", bundle.path, "--json").stdout)
        assert fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id).returncode == 0
        assert explained["linker_cache"] == last_choice(fake_runc_launcher)
        assert explained["linker_cache"]["method"] == "merge"


@pytest.mark.exhaustive
def test_a_line_past_ldconfigs_memory_costs_only_the_rest_of_its_file(node, run_container, image, workdir):
    root = copy_image(image, workdir / "image")
    compile_library(root / "opt/libown.so.1", "libown.so.1")
    (root / "etc/ld.so.conf.d/z.conf").write_text("/opt\n")
    with (root / "etc/ld.so.conf.d/sparse.conf").open("w") as file:
        file.truncate(3 * limits.LDCONFIG_MEMORY_BYTES)

    container = run_container(image=root, env=asking_for("0"))

    assert_driver_works(container, node)
    assert container.dlopen("libown.so.1")


@pytest.mark.parametrize("directory", ["usr", "etc"])
def test_a_rootfs_with_one_unwritable_directory_gets_the_driver(node, make_bundle, run_container, directory):
    bundle = make_bundle(env=asking_for("0", "all"))
    place = bundle.rootfs / directory
    kernel.bind(place, place)
    try:
        subprocess.run(["mount", "-o", "remount,bind,ro", place], check=True)
        container = run_container(bundle)
        assert driver_version(container) == node.driver_version
        assert container.sh("command -v nvidia-smi").endswith("/nvidia-smi\n")
        container.delete()
    finally:
        kernel.unmount(place)
