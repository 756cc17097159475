"""What happens to config.json: valid edits, the same each time, and none without a request."""

import json

import pytest

from tests.harness.fake_runc import read_handover
from tests.harness.images import LIBRARY_DIRECTORY
from tests.harness.prerequisites import FIXTURES, SHARED
from tests.harness.specs import asking_for, gpu_minors, schema_errors

OUR_BUNDLES = sorted(FIXTURES.glob("bundles/*.json"))
RECORDED_BUNDLES = sorted(SHARED.glob("samples/bundles/*.json"))
# Ours covers only what we write, but is always there.
SCHEMAS = [FIXTURES / "schemas/oci.json", *SHARED.glob("schemas/oci/config-schema.json")]


@pytest.fixture
def create(fake_runc_launcher):
    return lambda bundle: read_handover(fake_runc_launcher.run("create", "--bundle", bundle.path, bundle.id))


@pytest.fixture(params=OUR_BUNDLES + RECORDED_BUNDLES, ids=lambda path: "/".join(path.parts[-3::2]))
def engine_bundle(request, make_bundle):
    """A spec as an engine writes it, on our rootfs and with no request."""
    spec = json.loads(request.param.read_text())
    bundle = make_bundle()
    spec["root"]["path"] = str(bundle.rootfs) if spec["root"]["path"].startswith("/") else "rootfs"
    bundle.config.write_text(json.dumps(spec))
    bundle.set_env(NVIDIA_VISIBLE_DEVICES=None)
    return bundle


def test_an_engines_spec_stays_valid_and_a_second_edit_leaves_it_alone(node, engine_bundle, create):
    engine_bundle.set_env(NVIDIA_VISIBLE_DEVICES="3")

    create(engine_bundle)

    spec = engine_bundle.spec
    for schema in SCHEMAS:
        assert schema_errors(spec, schema) == []
    paths = [device["path"] for device in spec["linux"].get("devices", [])]
    paths += [mount["destination"] for mount in spec["mounts"]]
    is_sandbox = spec.get("annotations", {}).get("io.kubernetes.cri.container-type") == "sandbox"
    assert paths.count(f"/dev/nvidia{node.gpus[3].minor}") == (0 if is_sandbox else 1)

    create(engine_bundle)
    assert engine_bundle.spec == spec


def test_an_engines_spec_with_no_request_is_untouched(engine_bundle, create):
    before = engine_bundle.snapshot()
    create(engine_bundle)
    assert engine_bundle.snapshot() == before


def test_the_schema_check_can_fail(make_bundle):
    spec = make_bundle().spec
    spec["linux"]["devices"] = [{"path": "/dev/nvidia0", "type": "c", "major": "1", "minor": 0}]
    assert all(schema_errors(spec, schema) for schema in SCHEMAS)


@pytest.mark.parametrize(
    "env",
    [{}, asking_for(""), asking_for("void"), asking_for("0,void"), {"NOTE": "NVIDIA_VISIBLE_DEVICES=all"}],
    ids=["unset", "empty", "void", "void in a list", "only mentioned"],
)
def test_with_no_request_not_a_byte_changes(make_bundle, create, env):
    bundle = make_bundle(env=env)
    bundle.config.write_text(json.dumps(bundle.spec, indent="\t ", sort_keys=True) + "\n\n")
    before, inode = bundle.snapshot(), bundle.config.stat().st_ino

    create(bundle)

    assert bundle.snapshot() == before
    assert bundle.config.stat().st_ino == inode


def test_editing_twice_equals_editing_once(node, make_bundle, create):
    bundle = make_bundle(env=asking_for("all"))
    create(bundle)
    spec, once = bundle.spec, bundle.snapshot()

    create(bundle)

    assert len(gpu_minors(spec, node)) == 8
    assert bundle.spec == spec
    assert bundle.snapshot() == once


def test_what_we_do_not_know_passes_through(node, make_bundle, create):
    def add_novelties(spec):
        spec["fromTheFuture"] = {"largest": 2**64 - 1, "text": "naïve \u2603", "nothing": None}
        spec["linux"]["resources"]["novel"] = [1.5]
        spec["mounts"][0]["novel"] = True
        spec["process"]["env"].append("NO_EQUALS_SIGN")

    bundle = make_bundle(env=asking_for("0"), edit=add_novelties)
    before = bundle.spec

    create(bundle)

    after = bundle.spec
    assert gpu_minors(after, node)
    assert after["fromTheFuture"] == before["fromTheFuture"]
    assert after["linux"]["resources"]["novel"] == [1.5]
    assert [mount for mount in after["mounts"] if mount in before["mounts"]] == before["mounts"]
    assert set(before["process"]["env"]) <= set(after["process"]["env"])


def test_nvidias_prestart_hook_is_removed_and_others_stay(make_bundle, create):
    theirs = [{"path": f"/usr/bin/nvidia-container-{name}"} for name in ("runtime-hook", "toolkit")]
    other = {"path": "/usr/bin/set-up-network", "args": ["set-up-network", "prestart"]}
    hooks = {"prestart": [theirs[0], other, theirs[1]]}
    bundle = make_bundle(env=asking_for("0"), edit=lambda spec: spec.update(hooks=hooks))

    create(bundle)

    assert bundle.spec["hooks"]["prestart"] == [other]


def test_a_spec_that_was_private_stays_private(node, make_bundle, create):
    bundle = make_bundle(env=asking_for("0") | {"PASSWORD": "secret"})
    bundle.config.chmod(0o600)

    create(bundle)

    assert gpu_minors(bundle.spec, node)
    assert bundle.config.stat().st_mode & 0o777 == 0o600


def test_a_changed_request_takes_the_earlier_grant_back(node, make_bundle, run_container):
    bundle = make_bundle(env=asking_for("0", "compute,utility"))
    run_container(bundle).delete()

    bundle.set_env(**asking_for("1", "utility"))
    container = run_container(bundle)

    assert container.nvidia_nodes() == {"/dev/nvidiactl", f"/dev/nvidia{node.gpus[1].minor}"}
    assert gpu_minors(bundle.spec, node) == {node.gpus[1].minor}
    assert len(container.listdir("/proc/driver/nvidia/gpus")) == 1
    assert container.dlopen("libnvidia-ml.so.1").driver_version == node.driver_version
    assert container.dlopen("libcuda.so.1") is None
    assert "libcuda" not in container.sh("ldconfig -p")


@pytest.mark.parametrize("value", [None, "void"], ids=["removed", "void"])
def test_a_withdrawn_request_restores_the_spec(make_bundle, run_container, value):
    bundle = make_bundle(env=asking_for(value) if value else {})
    original = bundle.spec
    bundle.set_env(NVIDIA_VISIBLE_DEVICES="all")
    run_container(bundle).delete()

    bundle.set_env(NVIDIA_VISIBLE_DEVICES=value)
    container = run_container(bundle)

    assert bundle.spec == original
    assert container.nvidia_nodes() == set()
    assert container.dlopen("libcuda.so.1") is None
    assert not container.exists(f"{LIBRARY_DIRECTORY}/libcuda.so.1")


def test_taking_back_spares_a_gpu_that_the_engine_added_itself(node, make_bundle, create):
    numbers = {"type": "c", "major": node.majors["nvidia"], "minor": node.gpus[0].minor}

    def add_device(spec):
        spec["linux"]["devices"] = [{"path": f"/dev/nvidia{numbers['minor']}", **numbers}]
        spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **numbers})

    bundle = make_bundle(env=asking_for("0"), edit=add_device)
    original = bundle.spec["linux"]
    create(bundle)

    bundle.set_env(NVIDIA_VISIBLE_DEVICES=None)
    create(bundle)

    assert bundle.spec["linux"] == original
