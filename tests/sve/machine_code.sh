#!/usr/bin/env bash
# Usage: machine_code.sh OBJDUMP OBJECT...
# Checks that SVE stays where only a processor that has it goes, and that the float kernels' sums
# stay in registers.
set -euo pipefail
objdump=$1
shift

fail() {
  echo "$object: $*" >&2
  exit 1
}

# Prints the functions of $object that have an instruction which matches.
functions_with() {
  "$objdump" --disassemble --demangle --no-show-raw-insn "$object" |
    awk -v wanted="$1" '/>:$/ { name = $0 } /^ / && $0 ~ wanted && !seen[name]++ { print name }'
}

exponentials=
for object in "$@"; do
  if [[ -z $(functions_with '[ \t{]z[0-9]+\\.[bhsd]') ]]; then continue; fi
  [[ $object == */a64fx/* && $object != */detect.cc.o ]] || fail "baseline code has SVE instructions"
  # The linker may take a weak function from any object that has it.
  shared=$("$objdump" --syms --demangle "$object" | awk '/^[0-9a-f]+  w +F /')
  [[ -z $shared ]] || fail "these could stand in for another processor's: $shared"
  [[ $object == */sve_*.cc.o ]] || continue
  # The calling convention saves registers too, but only in functions that pass vectors.
  spilling=$(functions_with '\tstr\tz[0-9]')
  [[ -z $spilling ]] || fail "these store vectors on the stack: $spilling"
  exponentials+=$(functions_with '\tfexpa\t')
done
[[ $exponentials == *sve::Softmax* ]] || fail "the softmax has no FEXPA"
