# Sourced by the launch scripts: a fresh token, no reports to outside hosts, and shared steps.

export RAY_AUTH_MODE=token
export RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(python -c 'import secrets; print(secrets.token_hex(32))')}
export RAY_USAGE_STATS_ENABLED=0
# `ray start` sends one report even when reports are off, unless it has no URL to send it to.
export RAY_USAGE_STATS_REPORT_URL=none

scratch=$(mktemp -d /tmp/fedcvr-XXXXXX)
nodes=()
stop_nodes() {
  trap '' INT TERM
  kill ${nodes[@]+"${nodes[@]}"} 2>/dev/null || true
  wait
  rm -rf "$scratch"
}
trap stop_nodes EXIT
trap 'exit 130' INT TERM

# start_node COMMAND...
start_node() {
  "$@" >>"$scratch/nodes.log" 2>&1 &
  nodes+=($!)
}

# start_head COMMAND...
start_head() {
  # With this file in its home folder, a head does not ask cloud metadata addresses who hosts it.
  echo '{}' >"$scratch/ray_bootstrap_config.yaml"
  start_node env HOME="$scratch" FEDCVR_REAL_HOME="$HOME" \
    PYTHONUSERBASE="$(python -c 'import site; print(site.getuserbase())')" "$@"
}

# in_front COMMAND...: runs it, passes Ctrl-C and SIGTERM on to it, and returns its status.
in_front() {
  "$@" <&0 &
  local command=$! status=0
  trap 'kill "$command" 2>/dev/null || true; wait "$command" || true; exit 130' INT TERM
  wait "$command" || status=$?
  trap 'exit 130' INT TERM
  return "$status"
}

# wait_for_nodes ADDRESS COUNT
wait_for_nodes() {
  in_front python - "$@" "${nodes[@]}" <<'PYTHON' || { tail -n 20 "$scratch/nodes.log" >&2; exit 1; }
import os, socket, sys, time

address, count, launchers = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
deadline = time.monotonic() + 180


def pause():
    try:
        for pid in launchers:
            os.kill(int(pid), 0)
    except ProcessLookupError:
        sys.exit("A node ended while it was starting:")
    if time.monotonic() > deadline:
        sys.exit(f"{count} nodes did not come up at {address}:")
    time.sleep(0.2)


host, _, port = address.rpartition(":")
while socket.socket().connect_ex((host, int(port))):
    pause()
import ray

ray.init(address=address, logging_level="CRITICAL", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < count:
    pause()
PYTHON
}

# The port for the head: RAY_PORT, or else one that is free.
free_port() {
  echo "${RAY_PORT:-$(python -c 'import socket
print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')}"
}
