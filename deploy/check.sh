#!/usr/bin/env bash
# Checks each deployment file with its own validator. `./dev deploy` puts those on the PATH.
set -euo pipefail
cd "$(dirname "$0")"

work=$(mktemp -d)
servers=()
trap 'kill -KILL "${servers[@]}" 2>/dev/null; rm -rf "$work"' EXIT

echo "GitHub workflow"
actionlint ../.github/workflows/*.yml

echo "Compose"
docker-compose --file compose/demo.yaml config --quiet
for engine in vllm sglang trtllm; do
  MODEL=a/b TRTLLM_IMAGE=c docker-compose --file compose/fleet.yaml --file "compose/$engine.yaml" config --quiet
done

echo "systemd"
# The program must exist, and an unknown key is only a warning.
sed 's|/usr/local/bin/inferry|/bin/true|' systemd/inferry@.service >"$work/inferry@worker.service"
problems=$(systemd-analyze verify "$work/inferry@worker.service" 2>&1)
[ -z "$problems" ] || { echo "$problems" >&2 && exit 1; }

echo "Kubernetes"
# Only an API server knows all of the rules, so one is started on loopback.
read -r store peer api < <(python3 -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]))')
etcd --data-dir "$work/etcd" --listen-peer-urls "http://127.0.0.1:$peer" \
  --listen-client-urls "http://127.0.0.1:$store" --advertise-client-urls "http://127.0.0.1:$store" \
  >"$work/etcd.log" 2>&1 &
servers+=($!)
openssl genrsa -out "$work/key" 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,check,check,system:masters" >"$work/tokens"
kube-apiserver --etcd-servers "http://127.0.0.1:$store" --bind-address 127.0.0.1 --secure-port "$api" \
  --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir "$work" \
  --token-auth-file "$work/tokens" --service-account-issuer check --service-cluster-ip-range 10.0.0.0/24 \
  --service-account-key-file "$work/key" --service-account-signing-key-file "$work/key" \
  >"$work/api.log" 2>&1 &
servers+=($!)
disown -a
kube=(kubectl --kubeconfig /dev/null --cache-dir "$work/cache" --server "https://127.0.0.1:$api"
  --token "$token" --certificate-authority "$work/apiserver.crt")
until "${kube[@]}" get namespace default >/dev/null 2>&1; do
  [ "$SECONDS" -lt 180 ] || { tail "$work/api.log" >&2 && exit 1; }
  sleep 1
done
"${kube[@]}" apply --dry-run=server --validate=strict --warnings-as-errors --kustomize kubernetes
