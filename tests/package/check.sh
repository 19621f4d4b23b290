#!/usr/bin/env bash
# Installs a wheel built from the sdist, then the last commit straight from git, and runs each outside the checkout.
# Usage: check.sh PYTHON, an interpreter that has the dependencies and `build`.
set -euo pipefail

python=$1
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch  # With ccache, the copies of the source that are built here count as one.

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

install_and_run() {
    local environment=$scratch/$1 requirement=$2
    "$python" -m venv --without-pip "$environment"
    # This borrows the dependencies but not the editable install, as .pth files on a borrowed path are not run.
    site_packages "$python" >"$(site_packages "$environment/bin/python")/dependencies.pth"
    "$environment/bin/python" -m pip install -qq --no-deps --ignore-installed "$requirement"
    (cd "$scratch" && "$environment/bin/python" "$checkout/tests/package/smoke.py")
}

"$python" -m build --quiet --outdir "$scratch/dist" "$checkout"
install_and_run from-wheel "$scratch"/dist/*.whl
install_and_run from-git "git+file://$checkout"
