#!/usr/bin/env bash
# Installs SGLang 0.5.21 for a CPU into the current folder, with 1.0.1 and Mooncake beside it.
set -euo pipefail
here=$(dirname "$0")

micromamba create --quiet --yes --root-prefix "$PWD/mamba" --prefix "$PWD/env" -c conda-forge \
  python=3.12.15 numpy=2.5.4 'pytorch=2.13.0=cpu_mkl*' 'torchvision=0.28.0=cpu*'

add() { tools/bin/uv pip install --quiet --native-tls --no-deps --python env/bin/python "$@"; }
add --requirements "$here/requirements.lock"
add --target newer --requirements "$here/requirements-1.0.1.lock"
add --target mooncake mooncake-transfer-engine-non-cuda==0.3.13.post1

# Mooncake links against these even when it only uses TCP.
apt-get download -qq libibverbs1 libnl-3-200 libnl-route-3-200
for package in ./*.deb; do dpkg-deb --extract "$package" libraries; done
