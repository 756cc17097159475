"""Upgrades from each release in releases.txt to the working tree. `scripts/fetch-upgrade-wheels` comes first.

    def test_a_spec_lasts(host):
        host.generate_cdi_spec()     # the release does this
        host.upgrade()
        host.ctl("cdi", "validate")  # and the working tree this

test_stored_state.py shows that what a release left on a host still works. test_interface.py shows that
nothing which it offered has gone.
"""

import pytest

from tests.upgrade.borrowed import Site
from tests.upgrade.host import Host
from tests.upgrade.installation import Installation, read_releases


@pytest.fixture(scope="session", params=read_releases(), ids=lambda release: release.version)
def _installation(request, in_sandbox, session_dir):
    directory = session_dir / f"release-{request.param.version}"
    directory.mkdir()
    return Installation(request.param, directory)


@pytest.fixture
def installation(_installation):
    """The virtual environment, holding the release until the test calls `upgrade`."""
    _installation.roll_back()
    return _installation


@pytest.fixture
def host(installation, workdir, runtime, build_tools):
    return Host(installation, workdir, runtime.path)


@pytest.fixture
def site(host):
    """The stand-in API server and kubelet, for the DRA driver."""
    site = Site(host.node, host.directory)
    yield site
    site.close()
