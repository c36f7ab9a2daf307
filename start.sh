#!/usr/bin/env bash
# Sets up the system libraries and .venv if they are missing, then runs python with the arguments.
#
#   ./start.sh eapo_continuous.py --env-id Ant-v4
#   ./start.sh -m pytest -n 2
#
# Only the tests, the linters and the benchmark bring in requirements-dev.txt.
# TORCH=torch==2.13.0 picks the PyTorch release of a new .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
venv=$root/.venv
python=python$(<"$root/.python-version")

fail() { echo "error: $1" >&2 && exit 1; }
if [[ -d $venv ]]; then
    [[ -d $venv/lib/$python ]] || fail "$venv was not made with $python: move it away or delete it"
else
    "$python" -V &>/dev/null || fail "this needs $python on the PATH"
fi

# Qt 5 is for Procgen; EGL and Mesa are for MuJoCo video; torch.compile builds with gcc.
packages=(libqt5gui5 libegl1 libegl-mesa0 libgl1-mesa-dri gcc python3-venv python3-dev)
if ! command -v apt-get >/dev/null; then
    echo "No apt-get here: install Qt 5 yourself for Procgen, and EGL for MuJoCo video." >&2
elif [[ $(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u) != installed ]]; then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${packages[@]}" >&2
fi

requirements=requirements.txt
[[ $* =~ ^-m\ (pytest|ruff|mypy)|benchmark\.py ]] && requirements=requirements-dev.txt
wanted=$(cat "$root/requirements.txt" "$root/$requirements")
if [[ $wanted != "$(cat "$venv/installed-$requirements" 2>/dev/null)" ]]; then
    "$python" -m venv "$venv"
    "$venv/bin/pip" install "${TORCH:-torch}" -r "$root/$requirements" >&2
    echo "$wanted" >"$venv/installed-$requirements"
fi
exec "$venv/bin/python" "$@"
