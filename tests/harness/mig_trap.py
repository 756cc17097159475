"""Kills the DRA driver at a chosen step of dynamic MIG.

TRAP is code to run ahead of the driver, formatted with a file's path. If that file holds N, the driver removes it and
dies just before its Nth change, counted from 0: of a record, of a spec, or through NVML.
"""

TRAP = """
import os, pathlib, sys
from gpu_runtime.node.mig.control import MigControl
trap = pathlib.Path({!r})

def count():
    if trap.exists():
        if not (left := int(trap.read_text())):
            trap.unlink()
            os.kill(os.getpid(), 9)
        trap.write_text(str(left - 1))

def on_file(event, arguments):
    path = str(arguments[event == "os.rename"]) if event in ("os.rename", "os.remove") else ""
    if any(words in path for words in ("/partitions/", "/claims/", "-claim_")):
        count()

def one_by_one(self, gpu, steps, take=MigControl.take_steps):
    for step in steps:
        count()
        take(self, gpu, [step])

sys.addaudithook(on_file)
MigControl.take_steps = one_by_one
"""
