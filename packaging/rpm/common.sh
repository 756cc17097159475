# build-rpm copies this part into each scriptlet, before the .deb's scripts.
# shellcheck shell=sh
python_link=/usr/lib/gpu-runtime/python3
# rpm does not tell %posttrans whether it follows an upgrade.
previous=$([ ! -L "$python_link" ] || echo installed)

# Points the link at the system's Python if that is new enough, and otherwise at one installed beside it.
choose_python() {
    for python in /usr/bin/python3 /usr/bin/python3.12 /usr/bin/python3.11; do
        if "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            ln -sf "$python" "$python_link.new"
            mv -f "$python_link.new" "$python_link"
            return
        fi
    done
    echo "gpu-runtime: there is no Python 3.10 or later. Install python3.12, then this package again." >&2
    return 1
}

# In place of deb-systemd-helper. Only a first installation enables the unit, so there is no state to keep.
systemd_helper() {
    [ "$1" != --quiet ] || shift
    case $1 in
    was-enabled) [ -z "$previous" ] ;;
    enable | disable) ! command -v systemctl >/dev/null || systemctl --quiet "$1" "$2" ;;
    esac
}

# In place of deb-systemd-invoke, which starts no unit that is disabled and stopped.
systemd_invoke() {
    if [ "$1" = stop ] || systemctl --quiet is-enabled "$2" || systemctl --quiet is-active "$2"; then
        systemctl "$@"
    fi
}
