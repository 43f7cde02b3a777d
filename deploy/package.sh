#!/usr/bin/env bash
# Makes dist/: a release archive for this kind of machine, and the crates' packages.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
rm -rf dist

cargo build --locked --release
inferry=$target/release/inferry
version=$("$inferry" --version | cut -d' ' -f2)
name=inferry-$version-$(rustc --print host-tuple)
mkdir -p "dist/$name/completions" dist/crates
cp "$inferry" "dist/$name"
git archive HEAD LICENSE README.md deploy docs examples | tar --extract --directory "dist/$name"
for shell in bash zsh fish; do
  "$inferry" completions $shell >"dist/$name/completions/inferry.$shell"
done
tar --create --gzip --file "dist/$name.tar.gz" --directory dist "$name"
rm -r "dist/$name"

cargo package --locked --no-verify --workspace --target-dir dist/build \
  --exclude inferry-bench --exclude inferry-fuzz --exclude inferry-testkit
mv dist/build/package/*.crate dist/crates
rm -rf dist/build
# Until the packages are in a registry, this tells cargo to look beside the file.
echo '[patch.crates-io]' >dist/crates/local.toml
for package in dist/crates/inferry-[a-z]*.crate; do
  folder=$(basename "$package" .crate)
  echo "${folder%-"$version"} = { path = \"crates/$folder\" }" >>dist/crates/local.toml
done
ls dist
