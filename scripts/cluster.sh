#!/usr/bin/env bash
# Starts three nodes on loopback, splits their shard under load, kills a leader, verifies, and stops them.
# Usage: scripts/cluster.sh PATH-OF-SHARDSPLIT [RECORDS]
set -euo pipefail

binary=$1 records=${2:-500000}
dir=$(mktemp -d)
declare -A pids addresses

clean_up() {
  # shellcheck disable=SC2046 # One word for each process.
  kill $(jobs -p) 2>/dev/null || true
  wait
  rm -rf "$dir"
}
trap clean_up EXIT

step() { printf '\n== %s\n' "$*"; }
client() { "$binary" --server "$servers" "$@"; }

await() {
  for _ in $(seq 600); do
    "$@" && return
    sleep 0.1
  done
  echo "gave up waiting until $*" >&2
  tail "$dir"/*.log >&2
  exit 1
}

# A node's id is its place in the order of joining.
start() {
  local node=$1
  shift
  : >"$dir/$node.out"
  "$binary" --dir "$dir/$node" serve --listen "${addresses[$node]:-127.0.0.1:0}" "$@" >"$dir/$node.out" 2>>"$dir/$node.log" &
  pids[$node]=$!
  await grep -q Serving "$dir/$node.out"
  addresses[$node]=$(awk '{ print $NF }' "$dir/$node.out")
}

lines() { awk -v from="$1" -v to="$2" 'BEGIN { for (n = from; n < to; n++) printf "{\"key\":\"key/%09d\",\"value\":\"%0100d\"}\n", n, n }'; }
is_replicated() { client status --json | grep -q '"replicas":\[1,2,3\]'; }
all_agree() { client verify --json | grep -q '"compared_nodes":\[1,2,3\]'; }

# Writes new records until it is told to stop, and leaves their count. A failed write ends it without that.
load() {
  local next=$records
  until [[ -e $dir/stop ]]; do
    lines "$next" $((next + 2000)) | client import - >/dev/null
    next=$((next + 2000))
  done
  echo "$next" >"$dir/written"
}

step "Starting three nodes"
start 1
start 2 --join "${addresses[1]}"
start 3 --join "${addresses[1]}"
servers=${addresses[1]},${addresses[2]},${addresses[3]}
await is_replicated

step "Loading $records records"
lines 0 "$records" | client import -

step "Splitting under load"
load &
loader=$!
client split 0

leader=$(client status --json | grep -o '"leader":[0-9]\+' | head -1 | cut -d: -f2)
step "Killing node $leader, a leader, under load"
kill -9 "${pids[$leader]}"
wait "${pids[$leader]}" 2>/dev/null || true
client put "after the kill" "the other two serve" >/dev/null
client status

step "Starting it again, and verifying"
start "$leader"
touch "$dir/stop"
wait "$loader"
await all_agree
client verify | tee "$dir/verified"
grep -q "well: $(($(cat "$dir/written") + 1)) records" "$dir/verified"
step "No write failed, and none was lost"
