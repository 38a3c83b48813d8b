#!/usr/bin/env bash
# The command's JSON has every release's keys, with the same types. Whether a value is null depends on the machine.
# shellcheck source=tests/core/abi/common.sh
source "$(dirname "$0")/common.sh"

# broken TODAY RECORD...: prints the recorded keys that today's list does not keep.
broken() {
    awk '{ key = $1 " " $2 }
         NR == FNR { types[key] = $3; next }
         !(key in types) || (types[key] != $3 && types[key] != "null" && $3 != "null")' "$@"
}

keys >today
lost=$(broken today "$here"/releases/*.keys)
[[ -z $lost ]] || fail "These keys are gone, or have another type:" "$lost"

sed '/^probe .selected /d; s/^\(run .tokens\) number/\1 string/' today >damaged
[[ $(broken damaged "$here/releases/1.0.keys") == $'probe .selected string\nrun .tokens number' ]] ||
    fail "a missing key and a changed type went unnoticed"
