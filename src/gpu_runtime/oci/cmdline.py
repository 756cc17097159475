"""The command line of runc and crun: `[global flags] VERB [flags] ID [arguments]`."""

from __future__ import annotations

from gpu_runtime.base.values import NamedTuple

CREATING_VERBS = ("create", "run", "restore")
OTHER_VERBS = (
    "checkpoint", "delete", "events", "exec", "features", "help", "kill", "list", "pause", "ps", "resume",
    "spec", "start", "state", "update",
)  # fmt: skip

GLOBAL_VALUE_FLAGS = ("root", "log", "log-format", "rootless", "criu", "cgroup-manager", "log-level")
GLOBAL_SWITCHES = ("debug", "systemd-cgroup")
VERB_VALUE_FLAGS = (
    "console-socket", "pidfd-socket", "pid-file", "preserve-fds", "image-path", "work-path",
    "manage-cgroups-mode", "empty-ns", "lsm-profile", "lsm-mount-context",
)  # fmt: skip
VERB_SWITCHES = ("no-pivot", "no-new-keyring", "detach", "d", "keep", "no-subreaper")

# The flags whose values we need, and the fields of Call that take them.
_FIELDS = {"b": "bundle", "bundle": "bundle", "f": "spec_name", "config": "spec_name"}
_GLOBAL_FIELDS = {"log": "log", "log-format": "log_format"}


class Call(NamedTuple):
    """What we need to know of one call of the runtime."""

    verb: str = ""
    container: str = ""
    bundle: str = ""
    """The bundle's directory. Empty for the working directory."""
    spec_name: str = "config.json"
    log: str = ""
    log_format: str = "text"
    dry_run: bool = False
    wants_help: bool = False
    wants_version: bool = False
    mistake: str = ""
    """What is wrong with the command line, if we can tell."""

    @property
    def creates(self) -> bool:
        return self.verb in CREATING_VERBS and not (self.wants_help or self.wants_version)


def parse_call(arguments: list[str]) -> Call:
    """Parses a command line. It never fails: what runc would reject is left for runc to reject."""
    call = Call()
    rest = arguments[::-1]
    may_be_a_value = only_operands = False
    while rest:
        argument = rest.pop()
        if argument == "--" and not only_operands:
            only_operands = bool(call.verb)
        elif only_operands or not argument.startswith("-") or argument == "-":
            if call.verb:
                call = call._replace(container=call.container or argument)
            elif argument in CREATING_VERBS:
                call = call._replace(verb=argument)
            elif argument in OTHER_VERBS or not may_be_a_value:
                # What follows may be a command to run in the container, with flags of its own.
                return call._replace(verb=argument)
            may_be_a_value = False
        else:
            call, may_be_a_value = _read_flag(call, argument, rest)
    return call


def _read_flag(call: Call, argument: str, rest: list[str]) -> tuple[Call, bool]:
    """Adds a flag to the call, and says whether it is an unknown one, which may take the next argument."""
    name, attached, value = argument.removeprefix("-").removeprefix("-").partition("=")
    field = _FIELDS.get(name) or (None if call.verb else _GLOBAL_FIELDS.get(name))
    if field or name in (VERB_VALUE_FLAGS if call.verb else GLOBAL_VALUE_FLAGS):
        if not attached and not rest:
            return call._replace(mistake=f"{argument} needs a value"), False
        value = value if attached else rest.pop()
        return call._replace(**{field: value}) if field else call, False  # type: ignore[arg-type]
    if name == "dry-run":
        return call._replace(dry_run=value.lower() not in ("false", "f", "0")), False
    if name in ("h", "help"):
        return call._replace(wants_help=True), False
    if name in ("v", "V", "version") and not call.verb:
        return call._replace(wants_version=True), False
    if call.verb and argument.startswith("-b"):  # crun takes -bDIR
        return call._replace(bundle=argument[2:]), False
    return call, not attached and name not in GLOBAL_SWITCHES
