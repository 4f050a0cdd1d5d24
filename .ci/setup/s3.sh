# SeaweedFS is the S3-compatible server that the tests start. Debian does not package one.
if [ ! -x .tools/s3/bin/weed ]; then
  command -v micromamba >/dev/null || { echo "Install micromamba: it fetches SeaweedFS." >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$PWD/.tools/s3" --channel conda-forge 'seaweedfs>=4.18'
fi
