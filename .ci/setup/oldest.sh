# `make test-oldest` needs Python 3.12, which Debian 12 does not package, and the stub a compiler.
command -v g++ >/dev/null || apt_install g++
if [ ! -x .tools/python3.12/bin/python ]; then
  command -v micromamba >/dev/null || { echo "Install micromamba: it fetches Python." >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$PWD/.tools/python3.12" --channel conda-forge python=3.12
fi
export OLDEST_PYTHON="$PWD/.tools/python3.12/bin/python"
