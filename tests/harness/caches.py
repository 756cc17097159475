"""Where an installation's caches are, for tests that make a start cold or damage what it remembers."""

import shutil
from pathlib import Path

# Parsed settings are cached here whatever `state-dir` says, since that is one of the settings.
DEFAULT_STATE_DIR = Path("/run/gpu-runtime")


def cache_files(launcher):
    """Every file that root's starts through `launcher` remember something in."""
    own = (path for path in launcher.state_dir.rglob("*") if path.is_file())
    return [*own, *DEFAULT_STATE_DIR.glob("settings-*")]


def delete_caches(launcher):
    """Make the next start a cold one. Other starts may be running."""
    shutil.rmtree(launcher.state_dir, ignore_errors=True)
    for path in DEFAULT_STATE_DIR.glob("settings-*"):
        path.unlink(missing_ok=True)
