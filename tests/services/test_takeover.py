"""Our services beside another's that uses the same sockets, as while a node is switched to NVIDIA's or from it."""

import socket

import pytest

from gpu_runtime.kubernetes.common.sockets import ServedSocket
from tests.harness.waiting import wait_for, wait_for_value
from tests.services import other_plugin
from tests.services.kubelet import GPU


def listen_at(path):
    listener, new = socket.socket(socket.AF_UNIX), path.with_name(".other")
    listener.bind(str(new))
    listener.listen()
    new.rename(path)
    return listener


def wait_for_standby(service):
    wait_for(lambda: "has taken over" in service.get("/readyz")[1])


@pytest.mark.parametrize("other_listens", [True, False])
def test_closing_leaves_anothers_socket_and_nothing_of_ours(workdir, other_listens):
    path = workdir / "a.sock"
    before = set(workdir.iterdir())
    ours = ServedSocket(str(path), "Test", {}, "")
    ours.serve()
    with listen_at(path) as other:
        if not other_listens:
            other.close()
        assert (ours.is_served(), ours.is_taken_over()) == (False, other_listens)
        ours.close()
    assert set(workdir.iterdir()) - before == {path}


@pytest.mark.parametrize(
    "order",
    [
        "ours-first-and-stopped-at-once",
        "theirs-first",
        pytest.param("ours-first", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.matrix
def test_the_other_plugin_serves_on_when_ours_stops(kubelet, start, order):
    ours = None if order == "theirs-first" else start()
    theirs = other_plugin.serve(kubelet.directory)
    path = kubelet.directory / other_plugin.SOCKET
    inode = path.stat().st_ino
    lists = kubelet.lists
    ours = ours or start(wait=False)
    kubelet.lists = lists  # `start` forgets them
    if order != "ours-first-and-stopped-at-once":
        wait_for_standby(ours)

    assert ours.stop() == 0

    assert path.stat().st_ino == inode
    wait_for_value(kubelet.capacity, {GPU: other_plugin.DEVICES})
    theirs.stop(None).wait()


@pytest.mark.exhaustive
def test_ours_serves_once_the_other_plugin_has_ended(kubelet, start):
    theirs = other_plugin.serve(kubelet.directory)
    wait_for_standby(start(wait=False))
    theirs.stop(None).wait()
    wait_for_value(kubelet.capacity, {GPU: 8})


@pytest.mark.exhaustive
@pytest.mark.parametrize("taken", ["registrar", "service"])
def test_the_dra_driver_stands_by_for_another_and_leaves_its_socket(site, taken):
    driver = site.start()
    path = site.registrar if taken == "registrar" else site.state.with_name("dra.sock")
    with listen_at(path):
        wait_for_standby(driver)
    wait_for(lambda: "has not registered" in driver.get("/readyz")[1])
    site.register()
    wait_for_value(lambda: driver.get("/readyz")[0], 200)

    with listen_at(path):
        inode = path.stat().st_ino
        assert driver.stop() == 0
        assert path.stat().st_ino == inode
