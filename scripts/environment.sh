# shellcheck shell=bash
# The set-up that the other scripts share. Source it, then call:
#
#   use_environment FOLDER EXTRAS [PIP_ARGUMENT...]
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
    python -m pip install --quiet --disable-pip-version-check ".${extras:+[$extras]}" "$@" || return
    printf '%s\n' "$wanted" >"$stamp"
  fi
}

source_checksums() {
  find pyproject.toml CMakeLists.txt shmreplay -type f ! -name '*.pyc' ! -name '*.so' \
    -exec cksum {} + | LC_ALL=C sort
}
