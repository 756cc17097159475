"""The one applier, with edits from a Plan and from a CDI device."""

import copy

import pytest

from gpu_runtime.cdi.edits import from_cdi, to_cdi
from gpu_runtime.oci.apply import apply_edits
from gpu_runtime.oci.container import Container, IdRange
from gpu_runtime.oci.editor import Editor, take_back
from gpu_runtime.plan.edits import Edits, Hook, MountEdit, NodeEdit
from gpu_runtime.plan.model import Variable

ROOTFUL = Container("/rootfs", user=(7, 8), started_by_real_root=True)
MAPPED = ROOTFUL._replace(has_user_namespace=True, gid_map=(IdRange(0, 1000, 10),))
NODE = NodeEdit("/dev/x", "/host/dev/x", "c", 500, 1, 0o666)
RULE = {"allow": True, "type": "c", "major": 500, "minor": 1, "access": "rwm"}
DENY = {"allow": False, "access": "rwm"}
EDITS = Edits(
    nodes=(NODE,),
    mounts=(MountEdit("/", "/a", "bind", ("ro", "bind")),),
    env=(Variable("A", "new", ""),),
    groups=(44,),
    hooks=(Hook("createRuntime", "/bin/true", ("true",), ("A=1",), 5),),
)


def applied(edits, spec=None, container=ROOTFUL):
    spec = copy.deepcopy(spec or {})
    editor = Editor(spec)
    apply_edits(editor, edits, container)
    editor.finish()
    return spec


def without_record(spec):
    return {name: value for name, value in spec.items() if name != "gpuRuntimeGrant"}


def test_edits_become_a_specs_fields():
    device = {"path": "/dev/x", "type": "c", "major": 500, "minor": 1, "fileMode": 0o666, "uid": 7, "gid": 8}
    assert without_record(applied(EDITS, {"process": {"env": ["A=old", "B=1"]}})) == {
        "linux": {"devices": [device], "resources": {"devices": [RULE]}},
        "mounts": [{"destination": "/a", "type": "bind", "source": "/", "options": ["ro", "bind"]}],
        "process": {"env": ["B=1", "A=new"], "user": {"additionalGids": [44]}},
        "hooks": {"createRuntime": [{"path": "/bin/true", "args": ["true"], "env": ["A=1"], "timeout": 5}]},
    }


def test_what_the_engine_has_applied_already_is_not_added_twice():
    once = without_record(applied(EDITS))
    assert without_record(applied(EDITS.append(EDITS), once)) == once


@pytest.mark.parametrize(
    ("before", "after"), [([DENY, RULE], [DENY, RULE]), ([RULE, DENY], [RULE, DENY, RULE])]
)
def test_a_rule_is_added_unless_it_is_in_force(before, after):
    spec = applied(Edits(nodes=(NODE,)), {"linux": {"resources": {"devices": before}}})
    assert spec["linux"]["resources"]["devices"] == after


@pytest.mark.parametrize("container", [MAPPED, ROOTFUL._replace(started_by_real_root=False)])
def test_a_node_that_cannot_be_made_is_mounted(container):
    spec = applied(Edits(nodes=(NODE,)), container=container)
    assert "devices" not in spec["linux"]
    assert [(mount["source"], mount["destination"]) for mount in spec["mounts"]] == [
        ("/host/dev/x", "/dev/x")
    ]


def test_all_of_it_can_be_taken_back():
    before = {"mounts": [{"destination": "/a", "source": "theirs"}], "process": {"env": ["A=old"]}}
    spec = applied(EDITS._replace(fields=(("linux", "intelRdt", {"closID": "x"}),)), before)
    assert take_back(spec)
    assert spec == before


def test_edits_mean_the_same_after_a_trip_through_a_cdi_spec():
    assert applied(from_cdi(to_cdi(EDITS), "spec")) == applied(EDITS)


@pytest.mark.parametrize(
    ("container", "host_gid", "inside"),
    [(ROOTFUL, 44, 44), (MAPPED, 1004, 4), (MAPPED, 1010, None), (Container("/rootfs"), 44, None)],
)
def test_a_hosts_group_as_the_container_numbers_it(container, host_gid, inside):
    assert container.gid_inside(host_gid) == inside
