#!/usr/bin/env bash
# Finds or installs what the build needs, and points .cargo/config.toml at it.
# Safe to run again: it installs only what is missing.
set -euo pipefail
cd "$(dirname "$0")/.."

# The version that the `rocksdb` crate bundles, and generates its bindings from.
rocksdb_version=11.8.1
# Outside the checkout, so that an installed binary outlives the checkout.
cache="${XDG_CACHE_HOME:-$HOME/.cache}/shardsplit"
rocksdb_prefix="$cache/rocksdb-$rocksdb_version"
libclang_prefix="$cache/libclang"
config=.cargo/config.toml
config_mark='# Written by scripts/setup.sh.'

say() { echo "setup: $*" >&2; }
has() { command -v "$1" >/dev/null 2>&1; }

# conda_install PREFIX PACKAGE: fails if there is no conda client or no such package.
conda_install() {
  local client
  for client in micromamba mamba conda; do
    has "$client" || continue
    say "installing $2 from conda-forge into $1"
    rm -rf "$1"
    if "$client" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2" >&2; then
      touch "$1/.complete"
      return 0
    fi
  done
  return 1
}

# system_install WHAT APT_PACKAGE DNF_PACKAGE PACMAN_PACKAGE: as root installs, else names the command.
system_install() {
  local install
  if has apt-get; then install="apt-get update -qq && apt-get install -y -qq $2"
  elif has dnf; then install="dnf install -y $3"
  elif has pacman; then install="pacman -S --noconfirm $4"
  else say "$1 is missing. Install it with your package manager, then try again."; exit 1
  fi
  if [ "$(id -u)" != 0 ]; then
    say "$1 is missing. Run this, then try again:"
    say "  sudo sh -c '$install'"
    exit 1
  fi
  say "installing $1: $install"
  DEBIAN_FRONTEND=noninteractive sh -c "$install" >&2
}

# Prints the folder that holds libclang, if there is one.
find_libclang() {
  local dir
  for dir in "${LIBCLANG_PATH:-}" /usr/lib/llvm*/lib /usr/lib/llvm/*/lib* /usr/lib/*-linux-gnu /usr/lib64 /usr/lib /usr/local/lib; do
    if compgen -G "$dir/libclang.so*" >/dev/null || compgen -G "$dir/libclang-[0-9]*.so*" >/dev/null; then
      echo "$dir"
      return 0
    fi
  done
  [ -e "$libclang_prefix/.complete" ] && echo "$libclang_prefix/lib"
}

if [ -e "$config" ] && [ "$(head -n 1 "$config")" != "$config_mark" ]; then
  say "$config is your own, so it is left as it is"
  exit 0
fi
has cargo || { say "Rust is missing. Install it from https://rustup.rs, then try again."; exit 1; }
has c++ || system_install "a C++ compiler and libclang" "g++ libclang-dev" "gcc-c++ clang-devel" "gcc clang"
find_libclang >/dev/null || conda_install "$libclang_prefix" "libclang13=19" ||
  system_install libclang libclang-dev clang-devel clang
[ -e "$rocksdb_prefix/.complete" ] || conda_install "$rocksdb_prefix" "rocksdb=$rocksdb_version" ||
  say "no prebuilt RocksDB (it needs micromamba or conda): the first build compiles it, about 20 minutes on 2 cores"

libclang_dir=$(find_libclang)
mkdir -p .cargo
{
  echo "$config_mark"
  echo "[env]"
  echo "LIBCLANG_PATH = '$libclang_dir'"
  # A bare libclang has no stddef.h of its own; the C compiler's will do.
  echo "BINDGEN_EXTRA_CLANG_ARGS = '-idirafter $(cc -print-file-name=include)'"
  if [ -e "$rocksdb_prefix/.complete" ]; then
    echo "ROCKSDB_LIB_DIR = '$rocksdb_prefix/lib'"
    echo "SNAPPY_LIB_DIR = '$rocksdb_prefix/lib'"
    echo "[build]"
    echo "rustflags = ['-C', 'link-arg=-Wl,-rpath,$rocksdb_prefix/lib']"
    echo "rustdocflags = ['-C', 'link-arg=-Wl,-rpath,$rocksdb_prefix/lib']"
  fi
} >"$config.$$"
# In one step, since another make may be building.
mv "$config.$$" "$config"
