"""Compiles the few programs and libraries that images and tests need."""

import subprocess
from pathlib import Path


def compile_program(source_name, output):
    subprocess.run(["cc", "-O", "-o", output, Path(__file__).with_name(source_name), "-ldl"], check=True)
    return output


def compile_library(output, soname, source="int answer(void) { return 42; }"):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", output, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return output
