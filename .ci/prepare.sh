# Sourced by the scripts here: gives a scratch folder, `interpreter VERSION` and `uv`.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Without bytecode, every process that a test starts would spend ten seconds importing JAX and Orbax.
unset PYTHONDONTWRITEBYTECODE

interpreter() {
  if "python$1" -c '' 2>/dev/null; then command -v "python$1"; else echo "$(pyenv prefix "$1")/bin/python"; fi
}

# uv installs the same packages as the README's pip, minutes sooner.
"$(interpreter 3.11)" -m venv "$scratch/uv"
"$scratch/uv/bin/pip" install --quiet uv
uv() { "$scratch/uv/bin/uv" --quiet "$@"; }
