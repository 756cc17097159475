"""The query of memory, utilisation and processes, against the simulated NVML."""

from gpu_runtime.config.load import load_settings
from gpu_runtime.node.load import Scope, load_node
from gpu_runtime.node.nvml.usage import Usage, ask_usage
from gpu_runtime.simulator import build_node

MIB = 1 << 20


def test_each_device_tells_what_it_can_and_those_out_of_service_are_left_alone(tmp_path):
    node = build_node(tmp_path / "node", "h100-mig")
    settings = load_settings(str(node.config))._replace(state_dir=str(tmp_path / "state"), nvml_timeout=60)
    loaded = load_node(settings, Scope(mig=True), [])
    node.set_busy(0, 4711, memory_mib=1000, utilization=85)
    node.set_busy(1, 4712, 2, memory_mib=30)
    node.set_unsupported(2, ["memory"])
    node.set_fault(3, "hang")
    whole, parted, bare, drained = loaded.gpus

    usage = ask_usage(loaded.driver, [whole, parted, bare, drained._replace(drain="drained")], 60)

    in_mig = Usage(30 * MIB, None, {4712: 30 * MIB})
    assert usage == {mig.uuid: Usage(0, None, {}) for mig in parted.mig_devices} | {
        whole.uuid: Usage(1000 * MIB, 85, {4711: 1000 * MIB}),
        parted.uuid: in_mig,
        parted.mig_devices[2].uuid: in_mig,
        bare.uuid: Usage(None, 0, {}),
    }
    node.set_fault(0, "lost")
    assert list(ask_usage(loaded.driver, [whole, bare], 60)) == [bare.uuid]
