# shellcheck shell=bash
# Tools and dependencies that last from one run to the next, for the scripts that check a release.
# They lie in ~/.cache/shmreplay; remove that folder to have them all installed anew.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shmreplay
# The core calls getrandom and locks open files, which the next older sysroot, 2.17, lacks.
oldest_glibc=2.28

# Compiling every installed module takes far longer than caching those that are imported.
export PIP_COMPILE=false
unset PYTHONDONTWRITEBYTECODE

fail() { echo "$*" >&2 && exit 1; }
require() { command -v -- "$1" >/dev/null || fail "$0 needs $1, which is not a program"; }

# keep NAME MAKE ARGUMENT...
# Sets $kept to a folder that `MAKE FOLDER ARGUMENT...` has made, now or in an earlier run.
keep() {
  kept=$cache/$1
  mkdir -p "$cache"
  (
    flock 9
    [[ -f $kept/made-by && $(<"$kept/made-by") == "${*:2}" ]] && exit
    echo "Installing $kept ..." >&2
    rm -rf "$kept"
    "$2" "$kept" "${@:3}" >&2 && echo "${*:2}" >"$kept/made-by"
  ) 9>"$kept.lock"
}

conda_packages() { micromamba create --quiet --yes --channel conda-forge --prefix "$@"; }
python_packages() { "$2" -m venv "$1" && "$1/bin/python" -m pip install --quiet "${@:3}"; }

# keep_environment NAME PYTHON REQUIREMENT...
keep_environment() {
  keep "$1" python_packages "$(realpath "$("$2" -c 'import sys; print(sys.executable)')")" "${@:3}"
}

# keep_environment_with_wheel NAME PYTHON REQUIREMENT...
# The same, and installs there the wheel that would be released.
keep_environment_with_wheel() {
  local wheel
  keep_environment "$@"
  wheel=$("$repository/scripts/build-wheels" "$2")
  "$kept/bin/python" -m pip install --quiet --force-reinstall --no-deps "$wheel"
  "$kept/bin/python" -m pip install --quiet "$wheel"
}

# use_toolchain x86_64|aarch64
# Has builds compile for that processor and the oldest glibc, whose files are in $sysroot.
use_toolchain() {
  local target=linux-${1/x86_/}
  require micromamba
  keep "toolchain-$1" conda_packages "gxx_impl_$target=15.2" "sysroot_$target=$oldest_glibc" \
    cmake ninja
  # shellcheck disable=SC2034
  sysroot=$kept/$1-conda-linux-gnu/sysroot
  export PATH=$kept/bin:$PATH CXX=$kept/bin/$1-conda-linux-gnu-g++
  # This libstdc++ is newer than those of old systems, so the core takes a private copy along.
  export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"
  # conda-forge's own specs would have the core look for libraries in $kept.
  LDFLAGS+=" -specs=builtin.specs"
}

# Prints, one a line, the requirements at these dotted keys of pyproject.toml.
requirements() {
  local kept
  keep_environment toml python3 tomli
  "$kept/bin/python" - "$repository/pyproject.toml" "$@" <<'END'
import functools, sys, tomli
settings = tomli.load(open(sys.argv[1], "rb"))
for key in sys.argv[2:]:
    print(*functools.reduce(dict.get, key.split("."), settings), sep="\n")
END
}
