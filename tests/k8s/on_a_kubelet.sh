#!/usr/bin/env bash
# Runs test_on_a_kubelet.py, as root and after build_image.sh. Its namespaces have no way out, and
# keep from the machine whatever a kubelet changes.
set -euo pipefail
cd "$(dirname "$0")/../.."
if [ $$ != 1 ]; then
  exec unshare --net --pid --mount --fork --kill-child --mount-proc bash "$PWD/tests/k8s/on_a_kubelet.sh" "$@"
fi
mount --make-rshared /
for folder in /run /var/log /var/lib/kubelet /var/lib/cni; do
  mkdir -p $folder
  mount -t tmpfs tmpfs $folder
done
for setting in kernel/panic kernel/panic_on_oops kernel/keys/root_max{keys,bytes} \
  vm/overcommit_memory vm/panic_on_oom; do
  cat /proc/sys/$setting >"/run/${setting//\//.}"
  mount --bind "/run/${setting//\//.}" /proc/sys/$setting
done
ip link set lo up
ip link add pods type bridge
ip address add 10.0.0.1/16 dev pods
ip link set pods up
SUREFOOT_TEST_KUBELET=1 .venv/bin/pytest tests/k8s/test_on_a_kubelet.py "$@"
exit
