#!/usr/bin/env bash
# Installs the build in $1, then uses the installation as others would: a program built with
# find_package, and promtool on the metrics.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/lib.sh
source "$here/../../scripts/lib.sh"

work=$(mktemp -d)
trap 'stop_server; rm -rf "$work"' EXIT
cmake --install "$1" --prefix "$work/prefix" >/dev/null
[[ $(ldd "$work/prefix/bin/attnd") != *libgrpc* ]] || die "the server links libgrpc"
cmake -S "$here" -B "$work/build" -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix"
cmake --build "$work/build"

start_server "$work/prefix/bin/attnd" --device cpu --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0
[[ $("$work/build/example" "$server_address") == "2 3" ]] || die "the example gave a wrong result"
[[ $("$work/build/decode" "$server_address") == 011223 ]] || die "decode gave a wrong result"
curl --fail --silent --noproxy '*' "http://$metrics_address/metrics" | promtool check metrics
