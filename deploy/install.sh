#!/bin/sh
# Installs imgverify from the unpacked release that holds this script, and turns its services on.
#
#   sudo ./install.sh      for the machine, with systemd or OpenRC, under /usr/local
#   ./install.sh           for a user who runs a rootless containerd, under ~/.local
#   imgverify-uninstall    removes it again, as does ./install.sh --uninstall
#
# PREFIX names another folder than those. With DESTDIR, the files of a package for systemd are put
# below that folder, and nothing else is done.
set -eu
umask 022

fail() {
    echo "imgverify: $1" >&2
    exit 1
}

# Sets `init`, and where the files go.
choose_places() {
    prefix=${PREFIX:-/usr/local} settings=/etc/default/imgverify cache=/var/cache/imgverify
    if [ -n "${DESTDIR:-}" ]; then
        init=systemd units=$prefix/lib/systemd
    elif [ "$(id -u)" != 0 ]; then
        systemctl --user show-environment >/dev/null ||
            fail "this user has no systemd session; log in with ssh and not su, or install as root"
        config=${XDG_CONFIG_HOME:-$HOME/.config}
        init=user prefix=${PREFIX:-$HOME/.local} units=$config/systemd
        settings=$config/imgverify.conf cache=${XDG_CACHE_HOME:-$HOME/.cache}/imgverify
    elif [ ! -d /run/systemd/system ] && command -v openrc-run >/dev/null; then
        init=openrc
    elif command -v systemctl >/dev/null; then
        init=systemd units=/etc/systemd
    else
        fail "found neither systemd nor OpenRC; copy the file imgverify to a folder in your PATH"
    fi
    case $prefix in
    [!/]* | *[!A-Za-z0-9/._@+-]*) fail "a service cannot name $prefix; set PREFIX to a plain, absolute path" ;;
    esac
}

# put MODE FILE PLACE
put() { install -D -m "$1" "$2" "${DESTDIR:-}$3"; }

# put_service MODE FILE PLACE: also points it at the program.
put_service() {
    put "$@"
    sed -i "s|/usr/local/bin/imgverify|$prefix/bin/imgverify|" "${DESTDIR:-}$3"
}

remove() { rm -f "$3"; }

# each_file ACTION: calls it with MODE FILE PLACE.
each_file() {
    "$1" 755 imgverify "$prefix/bin/imgverify"
    "$1" 644 completions/imgverify.bash "$prefix/share/bash-completion/completions/imgverify"
    "$1" 644 completions/_imgverify "$prefix/share/zsh/site-functions/_imgverify"
    "$1" 644 completions/imgverify.fish "$prefix/share/fish/vendor_completions.d/imgverify.fish"
}

# each_service ACTION: as each_file.
each_service() {
    for name in imgverify-boot imgverify-watch; do
        case $init in
        openrc) "$1" 755 "deploy/openrc/$name" "/etc/init.d/$name" ;;
        systemd) "$1" 644 "deploy/$name.service" "$units/system/$name.service" ;;
        esac
        [ $init = openrc ] || "$1" 644 "deploy/$name-rootless.service" "$units/user/$name.service"
    done
}

control() {
    if [ $init = user ]; then systemctl --user "$@"; else systemctl "$@"; fi
}

# In a chroot, as for a machine's image, services can be enabled but not started.
is_booted() { [ -d /run/systemd/system ] || [ -e /run/openrc/softlevel ]; }

# The repair is not started now: it is for a boot.
turn_on() {
    if [ $init = openrc ]; then
        rc-update add imgverify-boot default
        rc-update add imgverify-watch default
        if is_booted; then rc-service imgverify-watch restart; fi
    else
        control enable imgverify-boot imgverify-watch
        if is_booted; then control daemon-reload && control restart imgverify-watch; fi
    fi
}

# It goes on if a service is off or gone already.
turn_off() {
    for name in imgverify-watch imgverify-boot; do
        if [ $init = openrc ]; then
            if is_booted; then rc-service "$name" stop || true; fi
            rc-update del "$name" default || true
        else
            if is_booted; then control stop "$name" || true; fi
            control disable "$name" || true
        fi
    done
}

install_all() {
    cd "$(dirname "$0")"
    [ -f imgverify ] || fail "there is no program beside this script; run the one at the top of a release"
    [ -n "${DESTDIR:-}" ] || ./imgverify --version || fail "the program does not run here; take the release for $(uname -m)"
    each_file put
    each_service put_service
    ln -sf imgverify "${DESTDIR:-}$prefix/bin/kubectl-imgverify"
    for page in man/*.1; do put 644 "$page" "$prefix/share/man/man1/${page#man/}"; done
    [ -e "${DESTDIR:-}$settings" ] || put 644 deploy/imgverify.conf "$settings"
    [ -z "${DESTDIR:-}" ] || return 0

    put 755 install.sh "$prefix/bin/imgverify-uninstall"
    turn_on
    # So that it survives a power cut that comes now.
    sync -f "$prefix" "$settings"
    echo "imgverify now watches this node, and repairs it at each boot. Its settings are in $settings."
}

uninstall_all() {
    turn_off
    each_file remove
    each_service remove
    rm -f "$prefix/bin/kubectl-imgverify" "$prefix/bin/imgverify-uninstall" "$prefix"/share/man/man1/imgverify*.1
    if [ $init != openrc ] && is_booted; then control daemon-reload; fi
    echo "imgverify is removed. These are left: its settings in $settings, its cache in $cache,"
    echo "and any quarantine, which is the folder imgverify-quarantine in containerd's root."
}

case ${0##*/}:$* in
imgverify-uninstall:) PREFIX=$(dirname "$(dirname "$(realpath "$0")")") action=uninstall_all ;;
*:--uninstall) action=uninstall_all ;;
*:) action=install_all ;;
*)
    sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2
    exit 2
    ;;
esac
choose_places
$action
