"""Builds an image's linker cache with the host's ldconfig, in a child that `sandbox` confines."""

from __future__ import annotations

import marshal
import os
import time

from gpu_runtime.base.errors import Refusal, reason
from gpu_runtime.linux import children, files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_runtime.config.settings import Settings
    from gpu_runtime.plan.model import DriverDirectory

_PLACES = ("/sbin/ldconfig", "/usr/sbin/ldconfig", "/usr/bin/ldconfig")
# A message to or from the child is one of these kinds, the length of its body in four bytes, and the body.
_DONE, _FAILED, _OUR_BUG = b"+", b"-", b"?"


def find_ldconfig(settings: Settings) -> str | None:
    """Finds the host's ldconfig, or gives None if it has none. A setting that names none is refused.

    It has to be static: inside the image, a loader or a shell would be the image's.
    """
    from gpu_runtime.linux.confined import Root
    from gpu_runtime.linux.elf import read_elf_in

    with Root("/") as host:
        for place in [settings.ldconfig] if settings.ldconfig else _PLACES:
            # On Ubuntu, ldconfig is a script that calls ldconfig.real.
            for path in (place + ".real", place):
                elf = read_elf_in(host, path)
                if elf and not elf.has_interpreter and os.access(path, os.X_OK):
                    return path
    if settings.ldconfig:
        raise Refusal(
            f"the setting `ldconfig`, or the flag for it, names {settings.ldconfig}, which is not a "
            "statically linked program",
            cure="Name glibc's (from the package libc-bin or glibc), or leave it out.",
            code="plan.bad-ldconfig",
        )
    return None


class Ldconfig:
    """The child for one run of ldconfig. With `early`, it makes its namespaces while the caller still plans."""

    def __init__(self, *, early: bool) -> None:
        self._pid = 0
        if early:
            self._start()

    def __enter__(self) -> Ldconfig:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pid:
            os.close(self._jobs)
            os.close(self._answers)
            children.end_child(self._pid)

    def _start(self) -> None:
        their_jobs, self._jobs = os.pipe()
        self._answers, their_answers = os.pipe()
        parent = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            _serve(their_jobs, their_answers, parent)
        os.close(their_jobs)
        os.close(their_answers)

    def run(
        self,
        program: str,
        rootfs: str,
        driver_dir: DriverDirectory,
        volumes: dict[str, str],
        conf: list[str],
        timeout: float,
    ) -> bytes:
        """Runs `program` on the image, with `conf` as the lines of ld.so.conf, and gives the cache that it writes."""
        if not self._pid:
            self._start()
        start = len(driver_dir.path) + 1
        names = {mount.destination[start:]: mount.source for mount in driver_dir.mounts}
        libraries = {name: source for name, source in names.items() if os.path.dirname(name) in ("", "lib32")}
        links = {link.path[start:]: link.target for link in driver_dir.links}
        job = (program, rootfs, driver_dir.path, libraries, links, volumes, "\n".join([*conf, ""]))
        try:
            _send(self._jobs, _DONE, marshal.dumps(job))
        except BrokenPipeError:
            pass  # the child has already failed, and its answer says why
        try:
            kind, body = _receive(self._answers, time.monotonic() + timeout)
        except TimeoutError as error:
            raise Refusal(
                f"ldconfig did not finish in the image within {timeout:g} s",
                cure="Look for a FIFO in its /etc/ld.so.conf.d or its library directories, raise ldconfig-timeout, "
                "or set linker-cache to merge.",
                code="apply.ldconfig-timeout",
            ) from error
        if kind == _OUR_BUG:
            raise RuntimeError(f"the child that runs ldconfig raised {body.decode()}")
        if kind != _DONE:
            raise Refusal(
                f"cannot build the container's linker cache: {body.decode() or 'ldconfig was killed'}",
                cure="Check the image's /etc/ld.so.conf, or set linker-cache to merge.",
                code="apply.ldconfig-failed",
            )
        return body


def _serve(jobs: int, answers: int, parent: int) -> None:
    """Is the child: enters the sandbox, takes one job, answers, and exits."""
    try:
        children.close_all_but(jobs, answers)
        from gpu_runtime.container.linker import sandbox

        sandbox.leave_the_host(parent)
        kind, job = _receive(jobs, None)
        if kind == _DONE:
            _send(answers, _DONE, sandbox.run_ldconfig(*marshal.loads(job)))
    except OSError as error:
        _send(answers, _FAILED, reason(error).encode("utf-8", "replace"))
    except BaseException as error:
        _send(answers, _OUR_BUG, ascii(error).encode())
    finally:
        os._exit(0)


def _send(fd: int, kind: bytes, body: bytes) -> None:
    files.write_all(fd, kind + len(body).to_bytes(4, "little") + body)


def _receive(fd: int, deadline: float | None) -> tuple[bytes, bytes]:
    """Reads one message's kind and body. A stream that ends too soon counts as a failure with no reason."""
    data = bytearray()
    while len(data) < 5 + int.from_bytes(data[1:5], "little"):
        chunk = children.read_some(fd, deadline)
        if not chunk:
            return _FAILED, b""
        data += chunk
    return bytes(data[:1]), bytes(data[5:])
