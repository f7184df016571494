#!/bin/sh
# Runs a command with only loopback, an empty environment and a temporary HOME.
# The names model.test and other.test lead to 127.0.0.1 there, and so do those of two providers.
set -eu
if [ "${1-}" != --inside ]; then
    home=$(mktemp -d)
    trap 'rm -rf "$home"' EXIT
    unshare --net --mount --map-root-user env -i HOME="$home" PATH="$PATH" LANG=C.UTF-8 \
        "$0" --inside "$@"
    exit
fi
shift
ip link set lo up
echo "127.0.0.1 localhost model.test other.test api.anthropic.com api.openai.com $(hostname)" \
    >"$HOME/hosts"
mount --bind "$HOME/hosts" /etc/hosts
exec "$@"
