#!/bin/sh
# Makes the virtual environment that the tests, the benchmarks and the linters use, and prints its folder.
# With a profile of Cargo's, it also installs the package there, as a user would.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
folder=${CARGO_TARGET_DIR:-$here/../../target}/python-${1:-lint}
tools="volatility3==2.28.2 capstone>=5.0.3,<6 mypy>=1.15 ruff>=0.12"
mkdir -p "$folder"
exec 9>"$folder/lock"
flock 9
if [ "$(cat "$folder/tools" 2>/dev/null)" != "$tools" ]; then
    python3 -m venv "$folder" >&2
    # shellcheck disable=SC2086
    "$folder/bin/python" -m pip install --quiet $tools >&2
    echo "$tools" >"$folder/tools"
fi
if [ $# -gt 0 ]; then
    MATURIN_PEP517_ARGS="--profile $1" "$folder/bin/python" -m pip install --quiet --force-reinstall --no-deps "$here" >&2
fi
cd "$folder" && pwd
