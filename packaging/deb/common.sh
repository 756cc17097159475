# The part that the .deb's maintainer scripts and the .rpm's scriptlets share. It is copied into each.
# shellcheck shell=sh disable=SC2034
private=/usr/lib/gpu-runtime
launcher=/usr/bin/gpu-runtime
config=/etc/gpu-runtime/config.yaml
unit=gpu-runtime.service
# Release 0.1 enabled this one, which runs the same service as `cdi watch`.
old_unit=gpu-runtime-cdi.service
# Release 0.1 had its stand-in deleted at boot by this file, which must not outlive the stand-in.
stand_in_expiry=/etc/tmpfiles.d/gpu-runtime-removed.conf
uninstalled=/var/lib/gpu-runtime/uninstalled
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

# Without bytecode, each start by a user who cannot write it would compile the modules again.
compile() {
    remove_bytecode
    find "$private" -type d -empty -delete
    /usr/bin/python3 -I -S -m compileall -q "$private" || say "some modules did not compile, so starts may be slow."
}

# Our file hides NVIDIA's, so it must begin with the restrictions in that one.
create_config() {
    incumbent=/etc/nvidia-container-runtime/config.toml
    [ ! -e "$config" ] && [ ! -L "$config" ] || return 0
    if [ ! -e "$incumbent" ] && [ ! -L "$incumbent" ]; then
        text=$(cat /usr/share/gpu-runtime/config.yaml)
    elif text=$(gpu-runtime-ctl config --convert "$incumbent"); then
        say "converted $incumbent to $config, which is the file to edit from now on."
    else
        say "$config was not created, since it would hide the settings in $incumbent."
        return 0
    fi
    mkdir -p "${config%/*}"
    printf '%s\n' "$text" >"$config.dpkg-new"
    sync "$config.dpkg-new"
    mv "$config.dpkg-new" "$config"
}

# Each launcher is replaced by one rename, and the old ones stay if this fails.
write_launchers() {
    # The operator's `uninstall` stands until their next `install`.
    if [ -e "$uninstalled" ] && ! grep -qs '^#: template=' "$launcher"; then
        say "it was uninstalled, and stays so. \`gpu-runtime-ctl install\` brings it back."
        return 0
    fi
    rm -f "$uninstalled"
    # The configuration that they remember, and not one that happens to be named in this shell.
    if GPU_RUNTIME_CONFIG=$(launcher_field config) gpu-runtime-ctl install --bin-dir /usr/bin >/dev/null; then
        rm -f "$stand_in_expiry"
    else
        say "the launchers in /usr/bin were not written. Correct that, then run \`dpkg-reconfigure gpu-runtime\`."
    fi
}

set_up() {
    compile
    create_config
    write_launchers
}

# Launchers that an operator put elsewhere with --bin-dir run our code too. Those of a venv are not our business.
launcher_directories() {
    grep -lsF "$private" /usr/local/bin/gpu-runtime /usr/local/sbin/gpu-runtime /usr/sbin/gpu-runtime |
        sed 's,/[^/]*$,,'
    echo /usr/bin
}

# `uninstall` leaves stand-ins for the containers that are running, and stops our services.
take_off() {
    for directory in $(launcher_directories); do
        if ! gpu-runtime-ctl uninstall --package-removal --bin-dir "$directory"; then
            say "the package stays installed, since an engine may still name it. Correct that, and remove it again."
            exit 1
        fi
    done
    rm -f "$uninstalled"
}
