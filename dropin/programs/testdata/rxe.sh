#!/bin/bash
# One end of the run under rxe-vm. Each program runs twice, with the roles swapped.
set -euo pipefail
side=$1 port=18600
if [[ $side == host ]]; then own=192.0.2.1 peer=192.0.2.2 gid=0; else own=192.0.2.2 peer=192.0.2.1 gid=1; fi

# The peer's server may not be up yet.
persist() {
	for _ in {1..60}; do
		if out=$("$@" 2>&1); then
			echo "$out"
			return
		fi
		sleep 1
	done
	echo "$out"
	return 1
}

for server in guest host; do
	ping=(rping -C 20 -S 4000 -V -p $((++port)))
	plain=(ib_write_bw -F -n 50 -x "$gid" -p $((++port)))
	cm=(ib_write_bw -F -n 50 -R -p $((++port)))
	if [[ $side == "$server" ]]; then
		"${ping[@]}" -s -a "$own"
		"${plain[@]}"
		"${cm[@]}"
	else
		persist "${ping[@]}" -c -v -a "$peer" | cut -c -40
		persist "${plain[@]}" "$peer"
		persist "${cm[@]}" "$peer"
	fi
done
