"""`gpu-runtime-ctl mig`, on simulated nodes."""

import json
import os

import pytest

from gpu_runtime.simulator import build_node


@pytest.fixture
def build(ctl, tmp_path):
    def build(*arguments, **options):
        node = build_node(tmp_path / "node", *arguments, **options)
        ctl.config = node.config
        return node

    return build


def layout(ctl, **by_gpu):
    """Writes a file with an entry for each `gpuN=devices`, where None is MIG off, and gives its flags."""
    entries = [
        {"devices": [int(name[3:])], "mig-enabled": devices is not None, "mig-devices": devices or {}}
        for name, devices in by_gpu.items()
    ]
    (ctl.directory / "l.yaml").write_text(json.dumps({"version": "v1", "mig-configs": {"new": entries}}))
    return "-f", "l.yaml"


def profiles(gpu):
    return sorted(device.profile for device in gpu.mig_devices) if gpu.mig_enabled else None


def test_only_what_differs_is_changed(ctl, build):
    node = build("h100-mig")
    before = node.gpus
    flags = layout(ctl, gpu0={"1c.3g.40gb": 2}, gpu1={"3g.40gb": 1, "2g.20gb": 2}, gpu2=None, gpu3=None)

    ctl.output("mig", "apply", *flags)

    after = node.gpus
    assert list(map(profiles, after)) == [["1c.3g.40gb"] * 2, ["2g.20gb", "2g.20gb", "3g.40gb"], None, None]
    assert after[1].mig_devices[:2] == before[1].mig_devices[:2]
    assert after[2] == before[2]


@pytest.mark.exhaustive
def test_a_dry_run_changes_nothing_and_an_export_brings_the_node_back(ctl, build):
    node = build("h100-mig", gpu_count=3)
    before = node.gpus
    (ctl.directory / "old.yaml").write_text(ctl.output("mig", "export"))
    assert "currently applied" in ctl.output("mig", "assert", "-f", "old.yaml", "-c", "current")

    plan = ctl.json("mig", "apply", "-c", "all-balanced", "--dry-run")["gpus"]
    assert [(gpu["sets_mode"], len(gpu["steps"])) for gpu in plan] == [(True, 8), (False, 0), (True, 8)]
    assert "GPU 0 has MIG off, and not 2 x 1g.10gb" in ctl.refusal("mig", "assert", "-c", "all-balanced")
    assert node.gpus == before and not (node.root / "var/lib/gpu-runtime/mig").exists()

    ctl.output("mig", "apply", "-c", "all-1g.10gb")
    assert list(map(profiles, node.gpus)) == [["1g.10gb"] * 7] * 3
    ctl.output("mig", "apply", "-f", "old.yaml")
    assert list(map(profiles, node.gpus)) == list(map(profiles, before))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("devices", "words"),
    [
        ({"3g.40gb": 2, "1g.10gb": 1}, "do not fit on GPU 1"),
        ({"1g.5gb": 1}, "has no MIG profile 1g.5gb. Choose from: 1g.10gb"),
        ({"7g.80gb": 1}, f"in use by process {os.getpid()} ('trainer')"),
        (None, f"in use by process {os.getpid()}"),
    ],
    ids=["too large", "unknown", "busy", "busy and off"],
)
def test_a_refusal_comes_before_any_gpu_is_changed(ctl, build, devices, words):
    node = build("h100-mig", gpu_count=2)
    node.set_busy(1, os.getpid(), 2)
    (node.root / f"proc/{os.getpid()}").mkdir()
    (node.root / f"proc/{os.getpid()}/comm").write_text("trainer\n")
    before = node.gpus
    assert words in ctl.refusal("mig", "apply", *layout(ctl, gpu0={"7g.80gb": 1}, gpu1=devices))
    assert node.gpus == before


@pytest.mark.exhaustive
def test_gpus_without_mig_are_skipped_unless_they_are_named(ctl, build):
    node = build("mixed")
    assert "RTX 3050 has none" in ctl.refusal("mig", "apply", *layout(ctl, gpu0={}))
    assert "selects none" in ctl.run("mig", "apply", *layout(ctl, gpu7={})).stderr
    partly = ctl.run("mig", "assert", *layout(ctl, gpu1=None, gpu7={}))
    assert partly.returncode == 0 and "GPUs that this node lacks: 7" in partly.stderr
    ctl.output("mig", "apply", "-c", "all-3g.40gb", "--mode-only")
    assert list(map(profiles, node.gpus)) == [None, [], None]


@pytest.mark.exhaustive
def test_a_mode_that_needs_a_reset_is_left_pending_and_can_be_taken_back(ctl, build):
    node = build("dgx-a100", gpu_count=2)
    for index in (0, 1):
        node.set_unsupported(index, ["reset"])
    result = ctl.run("mig", "apply", "-c", "all-7g.80gb")
    assert result.returncode == 1 and "GPU 1 needs a reset to turn MIG on" in result.stderr
    assert [(gpu.mig_enabled, gpu.mig_pending) for gpu in node.gpus] == [(False, True)] * 2

    assert "at its next reset" in ctl.refusal("mig", "assert", "-c", "all-disabled")
    ctl.output("mig", "apply", "-c", "all-disabled")
    assert not any(gpu.mig_pending for gpu in node.gpus)


@pytest.mark.exhaustive
def test_with_an_older_driver_the_mode_is_put_back_if_the_layout_does_not_fit(ctl, build):
    node = build("dgx-a100", gpu_count=1)
    node.set_unsupported(0, ["profiles-while-off"])
    assert "do not fit" in ctl.refusal("mig", "apply", *layout(ctl, gpu0={"4g.40gb": 2}))
    assert profiles(node.gpus[0]) is None
    ctl.output("mig", "apply", "-c", "all-2g.20gb")
    assert profiles(node.gpus[0]) == ["2g.20gb"] * 3


@pytest.mark.exhaustive
def test_applying_again_clears_away_a_half_made_device(ctl, build):
    node = build("a100-40gb")
    node.set_unsupported(0, ["compute-instances"])
    assert "cannot create the MIG device 7g.40gb" in ctl.refusal("mig", "apply", "-c", "all-7g.40gb")
    node.set_unsupported(0, [])
    ctl.output("mig", "apply", "-c", "all-3g.20gb")
    assert [instance.profile for instance in node.gpus[0].gpu_instances] == ["3g.20gb"] * 2
