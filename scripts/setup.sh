# Sourced by the other scripts. Makes .venv, installs the project and patches its vLLM.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

version=$(tr -d '[:space:]' <"$root/.python-version")
is_that_version() { [[ $("$1" --version 2>/dev/null) == "Python $version."* ]]; }

if [ ! -x "$venv/bin/uv" ]; then
  python=${PYTHON:-python$version}
  if ! is_that_version "$python"; then
    echo "vllm-overlay needs Python $version, the newest that vLLM is built for." \
      "Put python$version on the PATH, or name it in \$PYTHON." >&2
    exit 2
  fi
  "$python" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
elif ! is_that_version "$venv/bin/python"; then
  echo "$venv does not have Python $version. Delete it, and run this again." >&2
  exit 2
fi

if ! cmp -s "$root/pyproject.toml" "$venv/installed.toml"; then
  echo "Installing vLLM and vllm-overlay into $venv" >&2
  # uv does not read pip's settings.
  index=${PIP_INDEX_URL:-$("$venv/bin/python" -m pip config get global.index-url 2>/dev/null || true)}
  if [ -n "$index" ] && [ -z "${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-}" ]; then
    export UV_DEFAULT_INDEX=$index
  fi
  (cd "$root" && "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --editable '.[vllm,dev]')
  cp "$root/pyproject.toml" "$venv/installed.toml"
fi

# Hugging Face's HTTP client crashes on a timeout of more than 24 days.
if ((${HF_HUB_ETAG_TIMEOUT:-0} > 86400)); then export HF_HUB_ETAG_TIMEOUT=86400; fi
unset PYTHONDONTWRITEBYTECODE # Without bytecode, each import of vLLM takes three times as long.
export PATH=$venv/bin:$PATH
vllm-overlay apply >&2
