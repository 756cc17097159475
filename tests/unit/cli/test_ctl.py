"""What all of gpu-runtime-ctl's commands share: the list in --help, and how a refusal is printed."""

import pytest


@pytest.mark.parametrize("group", [(), ("cdi",)])
def test_help_cuts_no_summary_off(ctl, group):
    commands = ctl.run(*group, "--help", COLUMNS="80").stdout.partition("Commands:\n")[2].splitlines()

    assert commands
    assert [line for line in commands if line.endswith("...")] == []


def test_the_debug_variable_adds_a_traceback_with_its_causes(ctl):
    ctl.config.unlink()
    line = ctl.refusal("config")

    result = ctl.run("config", GPU_RUNTIME_DEBUG="1")

    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, line)
    assert result.stderr.startswith("Traceback")
    assert "FileNotFoundError" in result.stderr


def test_an_interval_that_cannot_be_waited_for_is_refused(ctl):
    result = ctl.run("serve", "--interval", "inf")

    assert result.returncode == 2 and "Invalid value for '--interval'" in result.stderr
