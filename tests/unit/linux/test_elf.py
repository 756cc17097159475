import os
import subprocess
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_runtime.linux import machine
from gpu_runtime.linux.confined import Root
from gpu_runtime.linux.elf import Note, read_elf_in
from tests.unit.properties import mutations, seeded


def read(path):
    with Root(str(path.parent)) as root:
        return read_elf_in(root, path.name)


@pytest.fixture
def build(library, tmp_path):
    def build(source, *flags):
        command = ["cc", *flags, "-o", tmp_path / "out", "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return read(tmp_path / "out")

    return build


def test_a_library(library):
    elf = read(library)
    assert (elf.bits, elf.machine) == (64, machine.ELF_MACHINES[64])
    assert (elf.soname, elf.has_interpreter) == ("libanswer.so.1", False)
    assert "libc.so.6" in elf.needed


@pytest.mark.parametrize("flags", [("-fPIE", "-pie"), ("-no-pie",)])
def test_a_program(build, flags):
    elf = build("int main(void) { return 0; }", *flags)
    assert (elf.soname, elf.has_interpreter) == (None, True)
    assert "libc.so.6" in elf.needed


def test_a_static_program(build):
    elf = build("void _start(void) {}", "-static", "-nostdlib")
    assert (elf.needed, elf.has_interpreter) == ((), False)


@pytest.mark.skipif(machine.ARCH != "x86_64", reason="only x86 compilers take -m32")
def test_a_32_bit_library(build):
    elf = build("int answer;", "-m32", "-shared", "-nostdlib", "-Wl,-soname,libsmall.so.3")
    assert (elf.bits, elf.machine, elf.soname) == (32, 3, "libsmall.so.3")


def test_a_note_that_is_not_loaded_is_found(build):
    note = (
        r".pushsection .note.ours,\"\",%note; .long 5, 3, 9; .ascii \"Ours\\0\\0\\0\\0abc\\0\"; .popsection"
    )
    assert Note(b"Ours", 9, b"abc") in build(f'__asm__("{note}");', "-shared").notes


@pytest.mark.parametrize("data", [b"", b"#!/bin/sh\n", b"\x7fELF\x02\x01", b"\x7fELF\x02\x02" + bytes(100)])
def test_other_files_are_not_elf(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert read(tmp_path / "file") is None


def test_a_fifo_is_not_elf(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert read(tmp_path / "fifo") is None


@seeded
@given(data=st.data(), within=st.sampled_from([64, 1024, None]))
def test_a_damaged_file_is_read_in_small_parts_or_rejected(library, data, within):
    damaged = data.draw(mutations(library.read_bytes(), within=within))
    path = library.with_name("damaged")
    path.write_bytes(damaged)

    with mock.patch("os.pread", wraps=os.pread) as pread:
        elf = read(path)

    assert all(call.args[1] <= 64 * 1024 for call in pread.call_args_list)
    assert elf is None or elf.bits in (32, 64)
