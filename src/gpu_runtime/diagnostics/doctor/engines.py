"""Whether each running engine really uses us."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from gpu_runtime.base.errors import Refusal
from gpu_runtime.cdi.generate import KIND
from gpu_runtime.cdi.registry import load_registry
from gpu_runtime.diagnostics.doctor import ask, survey
from gpu_runtime.diagnostics.doctor.ask import Runtimes
from gpu_runtime.diagnostics.doctor.finding import (
    FAILURE,
    SKIPPED,
    WARNING,
    Finding,
    failure,
    listed,
    ok,
    refused,
    skipped,
    warning,
)
from gpu_runtime.diagnostics.doctor.host import Host
from gpu_runtime.diagnostics.doctor.processes import others_are_hidden
from gpu_runtime.diagnostics.doctor.survey import Engine
from gpu_runtime.install import engines
from gpu_runtime.install.launchers import HOOK
from gpu_runtime.install.programs import DOCKER_HOOK
from gpu_runtime.linux import files
from gpu_runtime.linux.programs import is_ours

FOR_KUBERNETES = ("containerd", "crio")
_OCI_HOOK_DIRS = ("/usr/share/containers/oci/hooks.d", "/etc/containers/oci/hooks.d")


def check(host: Host) -> Iterator[Finding]:
    if others_are_hidden():
        yield skipped("engines.unseen", "cannot see root's processes", "Run doctor as root.")
    elif not host.engines:
        yield skipped(
            "engines.none", "Docker, containerd and CRI-O are not running, and Podman is not on PATH"
        )
    for engine in host.engines:
        for finding in _judge(host, engine):
            yield finding._replace(id=f"{engine.name}.{finding.id}")


def _install(engine: Engine, *flags: str) -> str:
    words = ["gpu-runtime-ctl", "install", "--engine", engine.name, *flags]
    if engine.process and engine.config != survey.usual_config(engine.name, engine.process):
        words += ["--engine-config", engine.config]
    return " && ".join(filter(None, [_sudo(engine) + shlex.join(words), _restart(engine)]))


def _restart(engine: Engine) -> str:
    command = engines.restart_command(engine.name, engine.config)
    return command and _sudo(engine) + command


def _sudo(engine: Engine) -> str:
    return "" if (engine.process.uid if engine.process else os.geteuid()) else "sudo "


def _judge(host: Host, engine: Engine) -> Iterator[Finding]:
    if obstacle := _obstacle(engine):
        yield obstacle
        return
    ours = engine.ours(engine.written)
    if engine.loaded and _use_of(engine, engine.loaded) != _use_of(engine, engine.written):
        yield _not_loaded(engine)
    elif not ours:
        yield _without_runtime(host, engine)
    else:
        yield _with_runtime(engine, list(ours))
        if theirs := _nvidias(engine):
            yield _nvidia_runtime(engine, theirs, WARNING)
        if engine.name == "docker":
            yield from _gpus_flag(engine)
        if not engine.loaded:
            yield from _unconfirmed(engine)


def _obstacle(engine: Engine) -> Finding | None:
    if engine.name == "docker" and engine.config.startswith("/var/snap/"):
        return failure(
            "snap",
            f"Docker is the snap: it reads {engine.config}, and is confined so that it cannot run gpu-runtime",
            "Install Docker from a package instead. Save your images and volumes first: they go with the snap.",
            "sudo snap remove docker",
        )
    if isinstance(engine.unasked, TimeoutError):
        cause = f"{engine.title} is running, but gave no answer within {ask.SECONDS} s"
        return failure(
            "hung", cause, "Unless it is still starting, read its log and restart it.", _restart(engine)
        )
    if engine.unreadable:
        if "Permission denied" in str(engine.unreadable):
            return refused("unseen", engine.unreadable, status=SKIPPED)
        cure = f"Correct it: {engine.title} cannot start with it."
        return failure("invalid-config", refused("", engine.unreadable).cause, cure)
    if isinstance(engine.unasked, ask.NotServed):
        if not engine.ours(engine.written) and not survey.kubelet_runs():
            return skipped("no-kubernetes", "containerd's CRI is off, and only that has runtimes to set up")
        cure = " ".join(engine.remarks) or "Its log says why."
        return failure("no-cri", "containerd's CRI plugin is not serving", cure, "sudo ctr plugins list")
    return None


def _use_of(engine: Engine, runtimes: Runtimes) -> tuple[dict[str, str], bool]:
    ours = engine.ours(runtimes)
    return ours, runtimes.default in ours


def _changed_since_start(engine: Engine) -> list[str]:
    return [
        path for path in engine.files if engine.process and engine.process.predates(os.path.realpath(path))
    ]


def _not_loaded(engine: Engine) -> Finding:
    def described(runtimes: Runtimes) -> str:
        ours, default = _use_of(engine, runtimes)
        entries = listed(f"{name} = {program}" for name, program in ours.items())
        return f"{entries}{' as the default' if default else ''}" if ours else "no gpu-runtime"

    written, loaded = described(engine.written), described(engine.runtimes)
    cause = f"{engine.config} has {written}, but the running {engine.title} has {loaded}"
    if engine.name == "containerd" and engine.remarks and not _changed_since_start(engine):
        return failure("not-heeded", cause, " ".join(engine.remarks), "sudo containerd config dump")
    return failure("not-restarted", cause, "Restart it.", _restart(engine))


def _nvidias(engine: Engine) -> str:
    """The name of NVIDIA's own runtime, if containers that ask for `nvidia` or for none would get it."""
    written, ours = engine.written, engine.ours(engine.written)
    for name in ("nvidia", written.default):
        if name not in ours and "nvidia-container-runtime" in written.programs.get(name, ""):
            return name
    return ""


def _nvidia_runtime(engine: Engine, name: str, status: str) -> Finding:
    return Finding(
        "nvidia-runtime",
        status,
        f"{engine.title}'s runtime {name} is still NVIDIA's own, {engine.written.programs[name]}",
        "Replace it. `uninstall` brings it back.",
        _install(engine, "--replace-nvidia", *([] if name == "nvidia" else ["--name", name])),
    )


def _without_runtime(host: Host, engine: Engine) -> Finding:
    if engine.process:
        usual = survey.read_engine(engine.name, None, survey.usual_config(engine.name, engine.process))
        # A system's containerd, beside that of k3s, has the better claim to the usual file.
        if usual.ours(usual.written) and all(each.config != usual.config for each in host.engines):
            cause = f"gpu-runtime is in {usual.config}, but {engine.title} was started with {engine.config}"
            return failure("other-config", cause, "Install into the file that it reads.", _install(engine))
    if theirs := _nvidias(engine):
        return _nvidia_runtime(engine, theirs, FAILURE)
    if engine.runtimes.cdi and any(
        spec["kind"] == KIND for spec in load_registry(host.settings.cdi_spec_dirs).specs.values()
    ):
        return ok("cdi-only", f"{engine.title} gets GPUs through CDI, as `{KIND}=0`")
    if _has_our_hook(engine):
        return warning(
            "hook-only",
            f"{engine.title} has only our prestart hook, whose grants an update or a systemd reload can take away",
            "Make gpu-runtime its runtime.",
            _install(engine, "--set-as-default"),
        )
    status = WARNING if engine.name == "podman" else FAILURE
    if engine.name == "containerd" and not survey.kubelet_runs():
        if any(each.name == "docker" for each in host.engines):
            return skipped("no-kubernetes", "containerd serves Docker and no kubelet, so it needs no entry")
        status = WARNING
    cause = f"{engine.title} does not use gpu-runtime: it is not in {engine.config}"
    return Finding("not-installed", status, cause, "Add it.", _install(engine))


def _has_our_hook(engine: Engine) -> bool:
    if engine.name == "docker":
        return is_ours(engine.locate(DOCKER_HOOK))
    definitions = (
        f"{directory}/{name}" for directory in _OCI_HOOK_DIRS for name in files.list_names(directory)
    )
    return engine.name != "containerd" and any(HOOK in (files.read_text(each) or "") for each in definitions)


def _with_runtime(engine: Engine, names: list[str]) -> Finding:
    if engine.written.default in names:
        return ok("ok", f"{engine.title} uses gpu-runtime by default")
    if engine.name not in FOR_KUBERNETES:
        return ok("not-default", f"{engine.title} uses gpu-runtime only with `--runtime {names[0]}`")
    return warning(
        "not-default",
        f"gpu-runtime is not {engine.title}'s default, so a pod gets no driver unless it names the runtime",
        f"Give GPU pods the runtimeClassName of a RuntimeClass with `handler: {names[0]}`, or make it the default.",
        _install(engine, "--set-as-default"),
    )


def _gpus_flag(engine: Engine) -> Iterator[Finding]:
    hook = engine.locate(DOCKER_HOOK)
    symptom = '`--gpus` fails with "could not select device driver"'
    if not hook:
        cause = f"there is no {DOCKER_HOOK} on dockerd's PATH, so {symptom}"
        yield failure("gpus-no-hook", cause, "Provide that name, and restart Docker.", _install(engine))
    elif not is_ours(hook):
        if not _use_of(engine, engine.written)[1]:
            cause = f"`--gpus` without `--runtime` goes to {hook}, which is not ours"
            cure = "Replace it. `uninstall` brings it back."
            yield warning("gpus-other-hook", cause, cure, _install(engine, "--replace-nvidia"))
    elif engine.process and engine.process.predates(hook):
        cause = f"{hook} is newer than dockerd, which seeks it only as it starts"
        yield warning(
            "gpus-not-restarted",
            cause,
            f"Restart Docker if {symptom}. A reload is not enough.",
            _restart(engine),
        )


def _unconfirmed(engine: Engine) -> Iterator[Finding]:
    """What can be said of an engine that was not asked."""
    if changed := _changed_since_start(engine):
        cause = f"{listed(changed)} has changed since {engine.title} started"
        yield warning(
            "maybe-not-restarted", cause, "Restart it, if that change added gpu-runtime.", _restart(engine)
        )
    for remark in engine.remarks:
        yield refused("maybe-not-heeded", Refusal(remark), status=WARNING)
    if engine.unasked:
        yield skipped(
            "unseen", f"judged by its files: cannot ask {engine.title} ({survey.why_unasked(engine)})"
        )
