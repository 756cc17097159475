"""How doctor takes the answers of engines that misbehave. Each is a stand-in, on a socket of the test's own."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from gpu_runtime.diagnostics.doctor import engine_api
from gpu_runtime.diagnostics.doctor.engine_api import CriNotServed, Runtimes, ask_containerd, ask_docker

INFO = json.dumps({"Runtimes": {"nvidia": {"path": "/bin/gpu-runtime"}}, "DefaultRuntime": "runc"}).encode()


@pytest.fixture
def address(tmp_path, monkeypatch):
    """A relative path, since a socket's may have only 107 bytes."""
    monkeypatch.chdir(tmp_path)
    return "engine.sock"


@pytest.fixture
def listener(address):
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(address)
        listening.listen()
        listening.settimeout(30)
        yield listening


def ask_docker_that_replies(listener, reply):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask_docker, listener.getsockname())
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(reply)
        return answer.result()


def test_dockers_release_is_read_from_its_answer(listener):
    reply = b'HTTP/1.1 200 OK\r\n\r\n{"Runtimes": {}, "ServerVersion": "29.2.0-rc.1"}'

    assert ask_docker_that_replies(listener, reply).release == (29, 2)


def test_dockers_answer_may_come_in_chunks(listener):
    reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(INFO), INFO)

    assert ask_docker_that_replies(listener, reply) == Runtimes({"nvidia": "/bin/gpu-runtime"}, "runc", False)


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        (b"HTTP/1.1 403 Forbidden\r\n\r\n" + INFO, "403 Forbidden"),
        (b"HTTP/1.1 200 OK\r\n\r\n[]", "lists no runtimes"),
        (b"hello\r\n", "not valid HTTP"),
    ],
)
def test_a_bad_answer_from_docker_is_named(listener, reply, says):
    with pytest.raises(ValueError, match=says):
        ask_docker_that_replies(listener, reply)


@pytest.mark.parametrize("ask", [ask_docker, ask_containerd])
def test_a_silent_engine_times_out(listener, address, monkeypatch, ask):
    monkeypatch.setattr(engine_api, "SECONDS", 0.1)

    with pytest.raises(TimeoutError):
        ask(address)


@pytest.mark.parametrize("ask", [ask_docker, ask_containerd])
def test_a_failure_to_connect_keeps_its_errno(address, ask):
    with pytest.raises(FileNotFoundError):
        ask(address)


def test_a_containerd_without_the_cri_is_told_apart(address):
    server = grpc.server(ThreadPoolExecutor(1))
    server.add_insecure_port(f"unix:{address}")
    server.start()
    try:
        with pytest.raises(CriNotServed):
            ask_containerd(address)
    finally:
        server.stop(None).wait()
