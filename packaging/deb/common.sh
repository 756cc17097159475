# build-deb copies this part into each maintainer script.
# shellcheck shell=sh disable=SC2034
private=/usr/lib/gpu-runtime
launcher=/usr/bin/gpu-runtime
config=/etc/gpu-runtime/config.yaml
unit=gpu-runtime-cdi.service
stand_in_expiry=/etc/tmpfiles.d/gpu-runtime-removed.conf
umask 022

say() {
    echo "gpu-runtime: $*" >&2
}

systemd_runs() {
    [ -d /run/systemd/system ]
}

# Prints a field of the installed launcher's header, `config` or `runtime`, or nothing.
launcher_field() (
    if grep -qs '^#: template=' "$launcher"; then
        sed -n "s/^#: $1=//p" "$launcher"
        return
    fi
    # The launchers of release 0.1 have no header, and hold the same facts in two assignments.
    gr_remembered='' gr_shortcut=''
    eval "$(grep -sE -m 2 '^gr_(remembered|shortcut)=' "$launcher")"
    case $1 in
    config) printf '%s\n' "$gr_remembered" ;;
    runtime) printf '%s\n' "${gr_shortcut#*|}" ;;
    esac
)

# dpkg does not know of these files, and would keep the directories that hold them.
remove_bytecode() {
    find "$private" -name __pycache__ -prune -exec rm -rf {} + || true
}
