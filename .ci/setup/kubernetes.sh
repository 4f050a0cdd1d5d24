# The chart is tested against a real API server, which needs no container runtime.
if [ ! -x .tools/kubernetes/bin/helm ]; then
  command -v micromamba >/dev/null || { echo "Install micromamba: it fetches Kubernetes." >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$PWD/.tools/kubernetes" --channel conda-forge \
    kubernetes-server etcd 'kubernetes-helm>=4'
fi
command -v tini >/dev/null || apt_install tini  # as in the image
# KubeRay's RayCluster schema, ray.io_rayclusters.yaml, is in its Helm chart under crds/.
export KUBERAY_SCHEMA="${KUBERAY_SCHEMA:-$PWD/../shared/kuberay}"
