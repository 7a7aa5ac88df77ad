#!/usr/bin/env bash
# Runs nvcc, and fails if ptxas had to serialise wgmma or ignore setmaxnreg. It reports those only
# as notes, though the kernel then loses its overlap, and no test would notice.
output=$("$@" 2>&1)
status=$?
[[ -z $output ]] || echo "$output"
[[ $output != *"Potential Performance Loss"* ]] || exit 1
exit "$status"
