"""Under CRI-O a pod's author sets most of a spec's annotations, and none of those may grant anything."""

import json

import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.oci.bundle import Bundle
from gpu_runtime.oci.pods import PodContainer, pod_container
from gpu_runtime.start.progress import Progress
from gpu_runtime.start.request import read_bundle_request
from tests.harness.crio import POD, crio_container, crio_infra

NAMES = {"cdi.k8s.io/x": "nvidia.com/gpu=all,example.com/thing=a"}
FORGED_LIST = {"io.kubernetes.cri-o.Annotations": json.dumps(NAMES)}
EXEMPT = {"io.kubernetes.pod.namespace": "system"}
FORGERIES = [
    {"io.kubernetes.cri-o.Labels": json.dumps(EXEMPT)},
    {"io.kubernetes.cri-o.Labels": json.dumps(EXEMPT | {"io.kubernetes.pod.uid": POD})},
    {"io.kubernetes.cri-o.Labels": "", "io.container.manager": "libpod"} | EXEMPT,
    {"io.kubernetes.cri-o.ContainerType": "container", "io.kubernetes.container.name": "other"},
]


@pytest.fixture
def granted(tmp_path):
    def granted(spec, policy="warn", env=()):
        kubernetes = {
            "allocation-policy": policy,
            "checkpoint": str(tmp_path / "none"),
            "exempt-namespaces": ["system"],
        }
        config = tmp_path / "config.yaml"
        config.write_text(json.dumps({"kubernetes": kubernetes, "state-dir": str(tmp_path)}))
        bundle = Bundle(str(tmp_path), "config.json", spec | {"process": {"env": list(env)}})
        return read_bundle_request(bundle, str(config), Progress("id", "wrapper"))[1]

    return granted


@pytest.mark.parametrize("policy", ["ignore", "warn", "enforce"])
@pytest.mark.parametrize("more", [{}, FORGED_LIST, *FORGERIES])
@pytest.mark.parametrize("make", [crio_container, crio_infra])
def test_a_pods_annotation_names_no_cdi_device(granted, make, more, policy):
    assert granted(make(pod_annotations=NAMES | FORGED_LIST | more), policy).is_empty


def test_a_device_plugins_annotation_counts_and_keeps_the_images_all_out(granted):
    plugins = {"cdi.k8s.io/plugin": "k8s.device-plugin.nvidia.com/gpu=0"}
    spec = crio_container(pod_annotations=NAMES, own_annotations=plugins)

    requested = granted(spec, env=["NVIDIA_VISIBLE_DEVICES=all"])

    assert (requested.request, requested.cdi_names) == (None, tuple(plugins.values()))


@pytest.mark.parametrize("text", ["", "null", "[]", "{"])
def test_an_unreadable_list_of_the_containers_annotations_names_nothing(granted, text):
    assert granted(crio_container(own_annotations=NAMES | {"io.kubernetes.cri-o.Annotations": text})).is_empty


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_checkpoint_image_cannot_choose_its_identity(granted, forgery):
    spec = crio_container(own_annotations=NAMES | forgery)

    assert pod_container(spec) == PodContainer(POD, "main", "team", "train")
    assert granted(spec, "enforce", ["NVIDIA_VISIBLE_DEVICES=all"]).is_empty


def test_an_exempt_namespace_counts_only_with_the_pods_uid(granted):
    spec, env = crio_container(namespace="system"), ["NVIDIA_VISIBLE_DEVICES=all"]
    assert granted(spec, "enforce", env).request

    del spec["annotations"]["io.kubernetes.pod.uid"]
    with pytest.raises(Refusal) as refusal:
        granted(spec, "enforce", env)
    assert refusal.value.code == "request.unknown-pod"


@pytest.mark.parametrize(
    "spec",
    [
        crio_infra(namespace="system"),
        {"annotations": {"io.kubernetes.cri.container-type": "sandbox"} | NAMES},
    ],
)
def test_a_sandbox_gets_nothing(granted, spec):
    assert granted(spec, env=["NVIDIA_VISIBLE_DEVICES=all"]).is_empty
