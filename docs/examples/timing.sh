#!/bin/bash
# Times one compression, and prints the figures as the last line.
#
# oarnight sweep --nodes 4 --one-per-node --repeat 10 -- bash timing.sh --level '[1 6 9]'
set -eu
level=$2
input=$OARNIGHT_SCRATCH/input
[ -e "$input" ] || seq 1000000 >"$input"

began=$(date +%s%N)
bytes=$(gzip "-$level" <"$input" | wc -c)
ended=$(date +%s%N)
echo "{\"milliseconds\": $(((ended - began) / 1000000)), \"bytes\": $bytes}"
