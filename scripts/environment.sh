# shellcheck shell=bash
# The set-up that the other scripts share. Source it, then call:
#
#   use_environment FOLDER EXTRAS [REQUIREMENT | --config-settings=SETTING]...
#
# That changes to the repository's root, makes a virtual environment in FOLDER with $PYTHON
# (default: python3), installs this checkout with the comma-separated EXTRAS unless it is up to
# date, and puts the environment first on PATH.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local folder=$1 extras=$2 python=${PYTHON:-python3} wanted
  shift 2
  cd "$repository" || return
  [[ $folder == /* ]] || folder=$PWD/$folder

  if [[ ! -x $folder/bin/pip ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
      echo "shmreplay needs Python 3.10 or later, which $python is not; set \$PYTHON to one" >&2
      return 1
    fi
    "$python" -m venv "$folder" || return
  elif [[ -n ${PYTHON:-} && $("$python" -VV) != $("$folder/bin/python" -VV) ]]; then
    echo "$folder was not made with $python; remove that folder, or unset \$PYTHON" >&2
    return 1
  fi
  export VIRTUAL_ENV=$folder PATH=$folder/bin:$PATH

  local stamp=$folder/shmreplay-installed
  wanted=$(printf '%s\n' "$extras" "$@" && source_checksums)
  if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Building shmreplay and installing it into $folder ..." >&2
    rm -f "$stamp"
    install_checkout "$extras" "$@" || return
    printf '%s\n' "$wanted" >"$stamp"
  fi
}

# Compiles the core while the dependencies download, since each takes about as long as the other.
install_checkout() (
  local extras=${1:+[$1]} settings=() requirements=() argument work
  for argument in "${@:2}"; do
    if [[ $argument == --* ]]; then settings+=("$argument"); else requirements+=("$argument"); fi
  done
  work=$(mktemp -d)
  trap 'wait && rm -rf "$work"' EXIT
  printf '%s\n' "${requirements[@]}" >"$work/constraints"
  pip() { python -m pip --quiet --disable-pip-version-check "$@"; }

  pip install "pip>=26.3" || exit # for --only-deps
  pip wheel --no-deps --wheel-dir "$work" "${settings[@]}" . &
  pip install --only-deps --constraint "$work/constraints" ".$extras" || exit
  wait $! || exit
  pip install --no-deps --force-reinstall "$work"/*.whl || exit
  ((${#requirements[@]} == 0)) || pip install "${requirements[@]}"
)

source_checksums() {
  find pyproject.toml CMakeLists.txt shmreplay -type f ! -name '*.pyc' ! -name '*.so' \
    -exec cksum {} + | LC_ALL=C sort
}
