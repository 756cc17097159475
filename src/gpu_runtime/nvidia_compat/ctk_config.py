"""`nvidia-ctk config`. It edits NVIDIA's config.toml and, when that is no longer read, our own file as well."""

from __future__ import annotations

import os
import sys
from typing import Any

import tomlkit

from gpu_runtime.base import flags
from gpu_runtime.base.errors import Refusal, quoted, reason
from gpu_runtime.base.flags import Flag
from gpu_runtime.config import documents, edit, toolkit_keys
from gpu_runtime.config.keys import KEYS, nearest
from gpu_runtime.config.load import INCUMBENT_CONFIG, default_settings, read_config
from gpu_runtime.config.parse import parse_config
from gpu_runtime.linux import files
from gpu_runtime.nvidia_compat.ctk import Context

_OUTPUT = Flag("output o")
_FLAGS = [Flag("config-file config c"), Flag("set", "list"), Flag("in-place i", "switch"), _OUTPUT]
_DEFAULT_VERBS = ("default", "create-default", "generate-default")


def run(context: Context, arguments: list[str]) -> None:
    if arguments[:1] and arguments[0] in _DEFAULT_VERBS:
        values, operands = flags.parse("nvidia-ctk config default", [_OUTPUT], arguments[1:])
        flags.no_operands("config default", operands)
        _write(values["output"], _edited(b"", toolkit_keys.STOCK))
        return
    values, operands = flags.parse("nvidia-ctk config", _FLAGS, arguments)
    flags.no_operands("config", operands)
    if values["in-place"] and values["output"]:
        raise Refusal("--in-place and --output cannot both be given.")
    path = os.path.abspath(values["config-file"] or context.toml or INCUMBENT_CONFIG)
    changes = dict(map(_assignment, values["set"]))
    before = read_config(path) if os.path.lexists(path) else _edited(b"", toolkit_keys.STOCK)
    earlier = parse_config(INCUMBENT_CONFIG, before)
    after = _edited(before, changes)
    parsed = parse_config(INCUMBENT_CONFIG, after)

    target = path if values["in-place"] else values["output"] and os.path.abspath(values["output"])
    if target == INCUMBENT_CONFIG and context.config and not context.config.endswith(".toml"):
        keys = [key for key, spelled in (earlier.spelled | parsed.spelled).items() if spelled in changes]
        ours = {key: parsed.values.get(key, getattr(default_settings(), KEYS[key][0])) for key in keys}
        if ours:
            _write(context.config, edit.with_values(context.config, read_config(context.config), ours))
            print(
                f"Also set {', '.join(ours)} in {context.config}, which is the file in force.",
                file=sys.stderr,
            )
    _write(target, after)
    for note in parsed.notes:
        print(f"warning: {note}", file=sys.stderr)


def _assignment(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if key not in toolkit_keys.DEFAULTS:
        suggestion = nearest(key, toolkit_keys.DEFAULTS)
        raise Refusal(
            f"--set names {quoted(key)}, which is no key{f' (did you mean {suggestion}?)' if suggestion else ''}."
        )
    usual = toolkit_keys.DEFAULTS[key]
    if value == "nil" and key.startswith("features."):
        return key, None
    if isinstance(usual, bool):
        return key, not equals or flags.boolean(key, value)
    if not equals:
        raise Refusal(f"--set {key} needs a value: --set {key}=VALUE.")
    if isinstance(usual, list) and not set(value).isdisjoint(",[]"):
        raise Refusal(f"the items of {key} are separated by colons, with no brackets: --set {key}=A:B.")
    return key, list(filter(None, value.split(":"))) if isinstance(usual, list) else value


def _edited(data: bytes, changes: dict[str, object]) -> bytes:
    document = tomlkit.parse(documents.decode_configuration(data))
    for key, value in changes.items():
        *tables, name = key.split(".")
        table: Any = document
        for each in tables:
            table = table.setdefault(each, tomlkit.table())
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
    return tomlkit.dumps(document).encode()


def _write(path: str | None, data: bytes) -> None:
    if not path:
        sys.stdout.buffer.write(data)
        return
    path = os.path.realpath(path)
    status = files.status_of(path)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.replace_file(path, data, status.st_mode & 0o777 if status else 0o644, durable=True)
    except OSError as error:
        raise Refusal(f"cannot write {reason(error)}. Run as root.") from None
