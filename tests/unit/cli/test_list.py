import pytest


@pytest.fixture(autouse=True)
def _on_the_node(ctl, node):
    ctl.config = node.config


@pytest.mark.node("h100-mig")
def test_the_table_has_a_row_for_each_gpu_and_mig_device(ctl, node):
    title, _, *rows = ctl.output("list").splitlines()
    assert title == "Driver 550.163.01, CUDA 12.4"
    assert " ".join(row.split()[0] for row in rows) == "0 1 1:0 1:1 1:2 1:3 2 3 3:0 3:1"
    assert rows[0].split()[1] == node.gpus[0].uuid
    assert rows[0].endswith("/dev/nvidia2")
    assert "(MIG on)" in rows[1] and "MIG 3g.40gb" in rows[2]


@pytest.mark.node("h100-mig")
def test_json_describes_the_node(ctl, node):
    gpus = ctl.json("list")["gpus"]
    assert [(gpu["names"], gpu["minor"], gpu["numa_node"]) for gpu in gpus] == [
        ([str(gpu.index), gpu.uuid, gpu.bus_id], gpu.minor, gpu.numa_node) for gpu in node.gpus
    ]
    assert [[mig["uuid"] for mig in gpu["mig_devices"]] for gpu in gpus] == [
        [mig.uuid for mig in gpu.mig_devices] for gpu in node.gpus
    ]


@pytest.mark.private
def test_a_failed_gpu_is_listed_with_the_others(ctl, node):
    node.set_fault(3, "lost")
    assert [gpu["index"] for gpu in ctl.json("list")["gpus"] if not gpu["fault"]] == [0, 1, 2, 4, 5, 6, 7]
    assert f"GPU 3 at {node.gpus[3].bus_id} has failed" in ctl.output("list")


@pytest.mark.private
@pytest.mark.node("rtx3050")
def test_a_node_without_its_driver_says_so(ctl, node):
    node.load_driver(None)
    ctl.config.write_text(ctl.config.read_text() + "load-kernel-modules: false\n")
    assert "not loaded" in ctl.refusal("list")


@pytest.mark.private
def test_a_broken_configuration_draws_only_a_warning(ctl, node):
    ctl.config.write_text(ctl.config.read_text() + "keep_driver: true\n")
    result = ctl.run("list")
    assert result.returncode == 0
    assert node.gpus[0].uuid in result.stdout
    assert "did you mean keep-driver?" in result.stderr
