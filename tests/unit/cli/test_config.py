import pytest
import yaml

from tests.harness import REPOSITORY

TOML = """\
accept-nvidia-visible-devices-envvar-when-unprivileged = false
swarm-resource = "DOCKER_RESOURCE_GPU,no"
[nvidia-container-cli]
root = "/run/nvidia: driver"
no-cgroups = true
[features]
ignore-imex-channel-requests = true
"""
STOCK = """\
disable-require = false
supported-driver-capabilities = "compat32,compute,display,graphics,ngx,utility,video"
[nvidia-container-cli]
load-kmods = true
[nvidia-container-runtime]
runtimes = ["docker-runc", "runc", "crun"]
modes.cdi.spec-dirs = ["/etc/cdi", "/var/run/cdi"]
modes.legacy.cuda-compat-mode = "ldconfig"
"""


@pytest.fixture
def toml(tmp_path):
    (tmp_path / "config.toml").write_text(TOML)
    return tmp_path / "config.toml"


def test_the_table_shows_each_value_and_its_source(ctl):
    ctl.config.write_text("runtimes: [crun]\n")
    lines = [" ".join(line.split()) for line in ctl.output("config").splitlines()]
    assert lines[0] == f"Configuration: {ctl.config}"
    assert {"runtimes [crun] in-force.yaml", "cuda-compat true default"} <= set(lines)


def test_json_gives_nvidias_spelling_and_what_has_no_effect(ctl, toml):
    report = ctl.json("config", toml.name)
    assert report["file"] == str(toml)
    assert report["settings"]["driver-root"] == {
        "value": "/run/nvidia: driver",
        "source": str(toml),
        "key": "nvidia-container-cli.root",
    }
    assert report["settings"]["host-root"] == {"value": "/", "source": "default", "key": None}
    assert [note.split()[0] for note in report["notes"]] == ["nvidia-container-cli.no-cgroups"]


def test_a_converted_file_gives_the_same_settings(ctl, toml):
    ctl.config.write_text(ctl.output("config", "--convert", toml))
    before, after = (
        {key: each["value"] for key, each in ctl.json("config", *file)["settings"].items()}
        for file in ([toml], [])
    )
    assert before == after
    assert after["requests.accept-env-when-unprivileged"] is False
    assert "# nvidia-container-cli.no-cgroups has no effect" in ctl.config.read_text()


def test_conversion_takes_the_toml_in_force_and_can_print_json(ctl, toml):
    ctl.config = toml.rename(toml.with_name("two\nlines.toml"))
    sections = yaml.safe_load(ctl.output("config", "--convert"))
    assert ctl.json("config", "--convert") == {key: value for key, value in sections.items() if value}


def test_a_stock_file_becomes_the_documented_sample_and_pins_nothing(ctl, toml):
    toml.write_text(STOCK)
    assert ctl.output("config", "--convert", toml).endswith((REPOSITORY / "config/config.yaml").read_text())


def test_conversion_warns_of_a_misspelt_key(ctl, toml):
    toml.write_text(TOML.replace("unprivileged", "unprivilged"))
    result = ctl.run("config", "--convert", toml)
    likely = "did you mean accept-nvidia-visible-devices-envvar-when-unprivileged?"
    assert likely in result.stderr and likely in result.stdout


def test_checking_a_file_changes_nothing(ctl, tmp_path):
    assert ctl.json("config")["settings"]["state-dir"]["value"] == str(tmp_path / "state")
    assert list(tmp_path.iterdir()) == [ctl.config]


@pytest.mark.parametrize("flags", [[], ["--json"], ["--convert"]])
def test_an_invalid_file_fails_with_one_line(ctl, flags):
    ctl.config.write_text("driver_root: /\n")
    assert "did you mean driver-root?" in ctl.refusal("config", ctl.config, *flags)


def test_a_missing_file_is_named(ctl):
    assert "absent.yaml: No such file or directory" in ctl.refusal("config", "absent.yaml")
