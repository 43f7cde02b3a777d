#!/usr/bin/env bash
# install.sh LANGUAGE FOLDER INTERPRETER: builds a client's package and installs it in FOLDER.
# FOLDER/run then runs FOLDER/program on it.
set -euo pipefail
clients=$(cd "$(dirname "$0")/../../clients" && pwd)
cd "$2"

case $1 in
  python)
    # A copy, since setuptools writes beside the source.
    cp -R "$clients/python" source
    "$3" -m pip wheel --quiet --no-deps ./source
    "$3" -m pip install --quiet --target packages inferry-*.whl
    ls packages/inferry-*.dist-info/licenses/LICENSE
    echo "PYTHONPATH='$2/packages' exec '$3' -S '$2/program'" >run
    ;;
  ts)
    # `./dev node` has built it, and other tests are using that.
    npm pack --silent --ignore-scripts "$clients/typescript"
    echo '{"type": "module"}' >package.json
    npm install --silent --no-audit --no-fund inferry-*.tgz @nats-io/transport-node@3.1.0 @types/node@20.19.0
    ls node_modules/inferry/LICENSE
    mv program main.ts
    "$clients/typescript/node_modules/.bin/tsc" --strict --skipLibCheck --module nodenext main.ts
    echo "exec '$3' '$2/main.js'" >run
    ;;
  go)
    mkdir -p src/app
    cp -R "$clients/go" src/inferry
    mv program src/app/main.go
    cd src/app
    if [ -d /usr/share/gocode/src/github.com/nats-io/nats.go ]; then
      export GO111MODULE=off GOPATH=$2:/usr/share/gocode
    else
      printf 'module app\nreplace inferry => ../inferry\n' >go.mod
      go mod tidy
    fi
    go build -o app .
    echo "exec '$PWD/app'" >"$2/run"
    ;;
esac
