"""`gpu-runtime-ctl explain`."""

import json

import pytest

from tests.harness.bundles import bind_mount

CUDA_12 = "cuda>=12.6 brand=nvidia,driver>=550,driver<551"


def explained(launcher, *arguments):
    result = launcher.ctl("explain", "--json", *arguments)
    report = json.loads(result.stdout)
    assert result.returncode == (report["refusal"] is not None)
    return report


@pytest.mark.node("h100-mig")
@pytest.mark.parametrize("capabilities", ["compute,utility", "all"])
def test_it_lists_exactly_what_a_dry_run_adds(launcher, make_bundle, workdir, capabilities):
    env = {"NVIDIA_VISIBLE_DEVICES": "0,1:0", "NVIDIA_DRIVER_CAPABILITIES": capabilities}
    bundle = make_bundle(env=env, mounts=[bind_mount(workdir, "/usr/bin")])
    before, untouched = bundle.spec, bundle.snapshot()
    dry_run = launcher.run("--dry-run", "-b", bundle.path)
    after = json.loads(dry_run.stdout)

    report = explained(launcher, bundle.path)

    new_mounts = after["mounts"][len(before["mounts"]) :]
    assert [(m["source"], m["destination"]) for m in report["mounts"]] == [
        (m["source"], m["destination"]) for m in new_mounts
    ]
    assert [(d["path"], d["major"], d["minor"]) for d in report["devices"]] == [
        (d["path"], d["major"], d["minor"]) for d in after["linux"]["devices"]
    ]
    assert [f"{each['name']}={each['value']}" for each in report["env"]] == after["process"]["env"][-1:]
    assert [each["path"] for each in report["hooks"]] == [
        each["path"] for each in after["hooks"]["createContainer"]
    ]
    assert report["groups"] == after["process"]["user"].get("additionalGids", [])
    linked = {line.split()[4] for line in dry_run.stderr.splitlines() if "would link" in line}
    assert {
        each["path"] for each in report["links"] if not each["path"].startswith("/usr/lib/nvidia-host/")
    } == linked
    reasons = [
        each["reason"] for name in ("mounts", "devices", "links", "env", "hooks") for each in report[name]
    ]
    assert all(reason and "CDI" not in reason for reason in reasons)
    assert bundle.snapshot() == untouched


def test_variables_alone_show_the_source_the_ids_and_the_requirements(launcher, node):
    uuid = node.gpus[3].uuid
    arguments = ("-e", f"NVIDIA_VISIBLE_DEVICES={uuid.lower()}", "-e", f"NVIDIA_REQUIRE_CUDA={CUDA_12}")

    report = explained(launcher, *arguments)

    assert report["request"]["source"] == "NVIDIA_VISIBLE_DEVICES"
    assert [(each["asked"], each["index"], each["uuid"]) for each in report["gpus"]] == [
        (uuid.lower(), "3", uuid)
    ]
    (check,) = report["requirements"]
    assert (check["met_by"], check["has"]["cuda"]) == (
        "brand=nvidia,driver>=550,driver<551",
        node.cuda_version,
    )
    assert report["warnings"] == []
    text = launcher.ctl("explain", *arguments).stdout
    assert f"/dev/nvidia{node.gpus[3].minor} " in text
    assert "\x1b" not in text


@pytest.mark.private
def test_a_refusal_shows_its_step_and_all_before_it(launcher, node):
    def step(*variables):
        report = explained(launcher, *(f"--env=NVIDIA_{each}" for each in variables))
        return report["refusal"]["step"], [
            name for name in ("request", "node", "gpus", "requirements") if report[name]
        ]

    assert step("VISIBLE_DEVICES=0", "DRIVER_CAPABILITIES=sound") == ("request", [])
    assert step("VISIBLE_DEVICES=9") == ("devices", ["request", "node"])
    assert step("VISIBLE_DEVICES=0", "REQUIRE_CUDA=cuda>=99") == (
        "requirements",
        ["request", "node", "gpus", "requirements"],
    )
    node.load_driver(None)
    assert step("VISIBLE_DEVICES=0") == ("node", ["request"])
    launcher.config.write_text("runtimes: 3")
    assert step("VISIBLE_DEVICES=0") == ("configuration", [])


def test_a_container_with_no_request_gets_nothing(launcher):
    assert (
        "is 'void', which asks for nothing"
        in launcher.ctl("explain", "-e", "NVIDIA_VISIBLE_DEVICES=void").stdout
    )


def test_a_word_that_names_no_container_and_no_bundle_is_refused(launcher):
    result = launcher.ctl("explain", "no-such-container")
    assert result.returncode == 1
    assert "nor the name or id of a running container" in result.stderr


def test_it_knows_of_gpus_from_anothers_cdi_spec(launcher, make_bundle):
    control = bind_mount("/dev/null", "/dev/nvidiactl")
    bundle = make_bundle(env={"NVIDIA_VISIBLE_DEVICES": "void"}, mounts=[control])

    assert "its engine has given it" in explained(launcher, bundle.path)["no_request"]
