"""The manifest of a kept driver: a stored format, which is all that is left after an upgrade."""

import json

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.node.driver import snapshot


@pytest.fixture
def manifest(tmp_path, write):
    write("kept/550.1/lib64/libnvx.so.1", "a library")
    write("kept/550.1/files/usr/bin/x", "a program")
    library = {"source": f"{tmp_path}/kept/550.1/lib64/libnvx.so.1", "name": "libnvx.so.1", "bits": 64}
    library |= {
        "soname": "libnvx.so.1",
        "aliases": ["libnvx.so"],
        "needs": [],
        "capabilities": ["dependency"],
    }
    file = {"kind": "program", "source": f"{tmp_path}/kept/550.1/files/usr/bin/x", "path": "/usr/bin/x"}
    file |= {"capabilities": ["utility"], "library": ""}
    return {"version": 1, "driver_root": str(tmp_path), "libraries": [library], "files": [file]}


@pytest.fixture
def load(tmp_path, write, settings, monkeypatch):
    def load(manifest):
        write("kept/550.1/manifest.json", json.dumps(manifest))
        for path in ("kept", "kept/550.1", "kept/550.1/manifest.json"):
            (tmp_path / path).chmod(0o755)
        return snapshot.discover_with_snapshot(
            settings._replace(keep_driver_dir=f"{tmp_path}/kept"), "550.1"
        )[0]

    monkeypatch.setattr(snapshot, "_is_noexec", lambda _: False)
    return load


def test_a_manifest_is_enough_by_itself_and_is_written_back_the_same(tmp_path, settings, manifest, load):
    driver = load(manifest)
    assert (driver.libraries[0].aliases, driver.libraries[0].only_if_needed) == (("libnvx.so",), True)
    snapshot._write(settings, driver, f"{tmp_path}/kept/550.1")
    assert (tmp_path / "kept/550.1/manifest.json").read_text() == json.dumps(manifest, indent=1)


@pytest.mark.parametrize(
    "damage",
    [{"version": 2}, {"driver_root": "/other"}, {"libraries": [{}]}, {"files": [7]}, {"files": None}],
)
def test_a_damaged_or_foreign_manifest_is_passed_over(manifest, load, damage):
    with pytest.raises(Refusal) as raised:
        load(manifest | damage)
    assert raised.value.code == "node.libraries-missing"


@pytest.mark.parametrize("answers", [[True], [False, True]], ids=["running", "just starting"])
def test_a_snapshot_that_a_container_has_mounted_is_not_freed(tmp_path, manifest, monkeypatch, answers):
    monkeypatch.setattr(snapshot, "is_mounted", lambda _: answers.pop(0))

    assert not snapshot.free_snapshot(f"{tmp_path}/kept/550.1")
    assert (tmp_path / "kept/550.1/lib64/libnvx.so.1").exists()


def test_what_an_interrupted_removal_left_is_freed(tmp_path, write, settings, manifest):
    write("kept/550.1.freeing/lib32/libnvx.so.1", "a library")
    write("kept/550.1/manifest.json", json.dumps(manifest))

    found = snapshot.own_snapshots(settings._replace(keep_driver_dir=f"{tmp_path}/kept"))
    assert list(map(snapshot.free_snapshot, found)) == [True, True]
    assert not any((tmp_path / "kept").iterdir())
