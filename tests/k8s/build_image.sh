#!/usr/bin/env bash
# Builds k8s/Dockerfile without Docker or a registry, for test_on_a_kubelet.py. It needs root.
# Debian's own packages and conda-forge's Python stand in for the base image.
#
#   tests/k8s/build_image.sh [OPTIONS OF buildah build]
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/.tools/kubelet
python=$(sed -n 's/^ARG PYTHON=//p' k8s/Dockerfile)

DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
  containerd containernetworking-plugins iptables mmdebstrap netavark >/dev/null
[ -x "$tools/bin/kubelet" ] || micromamba create --yes --quiet --prefix "$tools" \
  --channel conda-forge buildah runc 'kubernetes-node=1.34'

policy=(--signature-policy "$tools/etc/containers/policy.json")
buildah() { "$tools/bin/buildah" --root "$tools/images" --storage-driver overlay "$@"; }

trap 'buildah rm --all >/dev/null; umount "$tools/images/overlay" || true' EXIT

base=python:$python-slim-bookworm
if ! buildah inspect --type image "$base" >/dev/null 2>&1; then
  container=$(buildah from "${policy[@]}" scratch)
  root=$(buildah mount "$container")
  mmdebstrap --quiet --variant minbase --include ca-certificates,netbase bookworm | tar -x -C "$root"
  rm -r "${root:?}/usr/local"
  micromamba create --yes --quiet --always-copy --prefix "$root/usr/local" \
    --relocate-prefix /usr/local --channel conda-forge "python=$python" pip
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "${policy[@]}" "$container" "$base"
fi

name=surefoot:$(sed -n 's/^appVersion: *"\?\([^"]*\)"\?/\1/p' k8s/surefoot/Chart.yaml)
buildah build "${policy[@]}" --pull=never --layers --isolation chroot --network host \
  --ulimit "nofile=$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu)" --file k8s/Dockerfile --tag "$name" "$@" .
# Each pod's sandbox runs an image that only waits.
container=$(buildah from "${policy[@]}" --pull=never "$base")
buildah config --cmd 'sleep infinity' "$container"
buildah commit --quiet --rm "${policy[@]}" "$container" pause:1
rm -f "$tools"/{image,pause}.tar
buildah push --quiet "${policy[@]}" pause:1 "docker-archive:$tools/pause.tar:pause:1"
buildah push --quiet "${policy[@]}" "$name" "docker-archive:$tools/image.tar:$name"
