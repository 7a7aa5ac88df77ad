#!/usr/bin/env bash
# Fails unless the manual names each flag of the server at $1, each limit and each RPC, has no broken
# link, and is within its limit of words.
set -euo pipefail
cd "$(dirname "$0")/../.."
proto=proto/attnd/v1/attnd.proto

# The names are on standard input.
expect_in() {
  local name count=0 missing=0
  while read -r name; do
    count=$((count + 1))
    grep -qF -- "\`$name\`" "$1" || { echo "$1 lacks $name" && missing=1; }
  done
  echo "$1: looked for $count names"
  ((count > 0 && !missing))
}

"$1" --help | grep -oP '^  (-h,)?\K--[a-z-]+' | expect_in docs/server.md
sed -n '/^message Limits /,/^}/p' $proto | grep -oP '\w+(?= = \d)' | expect_in docs/server.md
grep -oP '^  rpc \K\w+' $proto | expect_in docs/api.md
python3 tests/manual/check_pages.py
