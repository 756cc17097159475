# A template, which packaging/build-rpm fills in. The scriptlets call the .deb's scripts as dpkg would.

# The tree is finished: nothing is to compile it, strip it or rewrite its shebangs.
%global __os_install_post %{nil}
# Every rpm since RHEL 8's reads these.
%global _binary_payload w6.xzdio
%global _binary_filedigest_algorithm 8
%global _buildhost localhost

%global nvidias nvidia-container-toolkit, nvidia-container-toolkit-base, libnvidia-container-tools

Name: gpu-runtime
Version: @VERSION@
Release: 1
Summary: Gives containers NVIDIA GPUs
License: Apache-2.0 AND MIT AND BSD-2-Clause AND BSD-3-Clause AND ISC AND PSF-2.0
BuildArch: noarch
# The Python packages that it carries are private.
AutoReqProv: no
Requires: (python3 >= 3.10 or python3.12 or python3.11)
Requires: coreutils, findutils, grep, sed
Recommends: (runc or containerd.io or crun)
Suggests: logrotate

%description
A replacement for nvidia-container-runtime, for Docker, containerd, CRI-O and
Podman. It can be installed beside NVIDIA's packages, and changes no engine's
configuration until "gpu-runtime-ctl install --engine" is run.

%install
cp -a %{tree}/. %{buildroot}

%files
%config(noreplace) /etc/logrotate.d/gpu-runtime
/usr/bin/gpu-runtime-ctl
/usr/lib/gpu-runtime
/usr/lib/systemd/system/gpu-runtime*.service
/usr/share/gpu-runtime
%doc /usr/share/doc/gpu-runtime

# Only at the transaction's end are the files of the version before gone.
%posttrans
@FUNCTIONS@
choose_python || exit
postinst configure "$previous"

%preun
@FUNCTIONS@
if [ "$1" -gt 0 ]; then
    prerm upgrade
    exit
fi
# A package that was never set up has nothing to take off.
[ -n "$previous" ] || exit 0
# Not as a condition, in which the shell would ignore the script's `set -e`.
prerm remove
status=$?
if [ "$status" -ne 0 ]; then
    postinst abort-remove
    exit "$status"
fi
systemd_helper disable gpu-runtime.service || true
systemd_helper disable gpu-runtime-cdi.service || true

%postun
@FUNCTIONS@
[ "$1" -gt 0 ] || postrm remove

# The Python that the link names may have gone, or may now read other bytecode.
%triggerpostun -- python3, python3.11, python3.12
@FUNCTIONS@
[ -n "$previous" ] || exit 0
choose_python || exit 0
postinst triggered

# rpm has no diversions, so these packages overwrite and delete the names that --replace-nvidia has taken.
%triggerin -- %{nvidias}
@FUNCTIONS@
[ -z "$previous" ] || renew_launchers

%triggerpostun -- %{nvidias}
@FUNCTIONS@
[ -z "$previous" ] || renew_launchers
