import pytest

from gpu_runtime.base.errors import Refusal
from gpu_runtime.config.parse import parse_config
from gpu_runtime.config.settings import CAPABILITIES

UNPRIVILEGED = "accept-nvidia-visible-devices-envvar-when-unprivileged"
MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"
CLI, RUNTIME = "[nvidia-container-cli]\n", "[nvidia-container-runtime]\n"
LEGACY = "[nvidia-container-runtime.modes.legacy]\n"


def parse(text):
    return parse_config("config.toml", text.encode())


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (f"{UNPRIVILEGED} = false", {"requests.accept-env-when-unprivileged": False}),
        (f"{MOUNTS} = true", {"requests.accept-volume-mounts": True}),
        ("disable-require = true", {"requests.check-requirements": False}),
        ('swarm-resource = "A, B"', {"requests.swarm-variables": ("A", "B")}),
        ('supported-driver-capabilities = "video,ngx"', {"requests.allowed-capabilities": ("video", "ngx")}),
        ('supported-driver-capabilities = "all"', {"requests.allowed-capabilities": CAPABILITIES}),
        (CLI + '\troot\t= "/driver"', {"driver-root": "/driver"}),
        (CLI + 'root = ""', {}),
        (CLI + "load-kmods = false", {"load-kernel-modules": False}),
        (CLI + 'ldconfig = "@/opt/ldconfig"', {"ldconfig": "/opt/ldconfig"}),
        (CLI + 'ldconfig = "@/sbin/ldconfig.real"', {}),
        (CLI + 'ldconfig = "/the/images/ldconfig"', {}),
        (RUNTIME + 'runtimes = ["crun"]', {"runtimes": ("crun",)}),
        (RUNTIME + 'debug = "/var/log/gpus"', {"log-file": "/var/log/gpus"}),
        (RUNTIME + 'debug = "/dev/null"', {}),
        (LEGACY + 'cuda-compat-mode = "disabled"', {"cuda-compat": False}),
        (LEGACY + 'cuda-compat-mode = "hook"', {"cuda-compat": True}),
        ("[features]\nignore-imex-channel-requests = true", {"features.imex": "ignore"}),
        ("[features]\nignore-imex-channel-requests = false", {}),
        ("[features]\nno-additional-gids-for-device-nodes = true", {"device-groups": False}),
        ("[from-the-future]\nkey = 1", {}),
    ],
)
def test_nvidias_keys_in_our_terms(text, values):
    assert parse(text).values == values


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLI + "no-cgroups = true", "nvidia-container-cli.no-cgroups has no effect"),
        (RUNTIME + 'mode = "cdi"', "there are no modes"),
        (CLI + f"{UNPRIVILEGED} = false", "above the first [table]"),
        (UNPRIVILEGED.replace("leged", "lged") + " = false", f"(did you mean {UNPRIVILEGED}?)"),
        (CLI + "load_kmods = false", "(did you mean nvidia-container-cli.load-kmods?)"),
        ("[nvidia-container-cly]\nroot = '/a'", "(did you mean nvidia-container-cli.root?)"),
        ("[from-the-future]\nxyz = 1", "from-the-future.xyz has no effect"),
    ],
)
def test_a_key_without_effect_is_remarked_on(text, words):
    parsed = parse(text)
    assert parsed.values == {}
    assert [words in note for note in parsed.notes] == [True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'{UNPRIVILEGED} = "false"', f"{UNPRIVILEGED} must be true or false"),
        # Taken as unset, a template's empty variable would lift the restriction.
        (f'{UNPRIVILEGED} = ""', f"{UNPRIVILEGED} must be true or false"),
        ('supported-driver-capabilities = "cuda"', r"supported-driver-capabilities\[0\] must be"),
        (CLI + 'root = "driver"', "nvidia-container-cli.root must be an absolute path"),
        ("a = 1\nb = oops", "not TOML: .* line 2"),
        ("```toml\na = 1", "in '```toml'"),
        (CLI + CLI, "not TOML"),
    ],
)
def test_a_mistake_is_refused_in_the_files_own_words(text, cause):
    with pytest.raises(Refusal, match=cause):
        parse(text)
