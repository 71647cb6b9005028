#!/usr/bin/env bash
# What a release needs beyond CI: fresh seeds, the slow tests, the newest and the oldest torch (downloads of gigabytes),
# the newest vLLM and SGLang, and the oldest SQLite. It runs every part, and fails if any did. `make release-check` calls it.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${1:-.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
failed=()

check() {
    echo "== $1"
    "$2" || failed+=("$1")
}

marked() {
    TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= "$python" -m pytest --quiet -m "release and interpretable"
    local interpreted=$?
    "$python" -m pytest --quiet -m release && return $interpreted
}

newest_torch() {
    "$python" -m venv "$scratch/env" && "$scratch/env/bin/pip" install --quiet --editable ".[models]" pytest pytest-xdist &&
        "$scratch/env/bin/python" -c "import torch; print('torch', torch.__version__)" &&
        "$scratch/env/bin/python" -m pytest --quiet --numprocesses auto --maxprocesses 4 -m "torch and not release" &&
        TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= "$scratch/env/bin/python" -m pytest --quiet -m "torch and interpretable"
}

# On a CPU, this transformers needs psutil for `generate_batch`.
oldest_torch() {
    "$python" -m venv "$scratch/old" &&
        "$scratch/old/bin/pip" install --quiet --editable . "torch==2.11.*" "transformers==5.17.*" psutil pytest pytest-xdist \
            compressed-tensors peft &&
        "$scratch/old/bin/python" -m pytest --quiet --numprocesses auto --maxprocesses 4 -m "not release"
}

# Their Python runs on what `make test` installed for the oldest vLLM. Of SGLang only the source files are read.
newest_engines() {
    "$python" -m pip install --no-compile --no-deps --target "$scratch/engines" vllm sglang | tail -n 1 || return
    local -x PYTHONPATH=$scratch/engines${PYTHONPATH:+:$PYTHONPATH}
    TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= "$python" -m pytest --quiet -m "(vllm or sglang) and interpretable"
    local interpreted=$?
    "$python" -m pytest --quiet -m "vllm or sglang" && return $interpreted
}

# conda-forge has no 3.31, so this takes the release before it. tunedb needs 3.31 for `trusted_schema` alone.
oldest_sqlite() {
    micromamba create --quiet --yes --no-deps --prefix "$scratch/sqlite" --channel conda-forge sqlite=3.30.1 || return
    echo "import sqlite3; assert sqlite3.sqlite_version == '3.30.1'; sqlite3.sqlite_version_info = (3, 31, 0)" \
        >"$scratch/sqlite/sitecustomize.py"
    # Python links to two later functions, which tunedb never calls.
    echo "void sqlite3_serialize() {} void sqlite3_deserialize() {}" | cc -shared -x c - -o "$scratch/later.so" || return
    LD_PRELOAD=$scratch/sqlite/lib/libsqlite3.so.0:$scratch/later.so PYTHONPATH=$scratch/sqlite${PYTHONPATH:+:$PYTHONPATH} \
        "$python" -m pytest --quiet --numprocesses auto --maxprocesses 4 -m sqlite
}

# MinIO and the stand-in for GCS run on the loopback address. s3fs takes only its own version of fsspec, so they are kept apart.
buckets() {
    micromamba create --quiet --yes --prefix "$scratch/minio" --channel conda-forge minio-server &&
        "$python" -m pip install --quiet --target "$scratch/buckets" s3fs gcsfs &&
        PATH=$PATH:$scratch/minio/bin PYTHONPATH=$scratch/buckets${PYTHONPATH:+:$PYTHONPATH} \
            "$python" -m pytest --quiet -m release tests/sharing/test_remote_servers.py -k "minio or gcs"
}

check "Fresh seeds, and the slow tests" marked
check "Stores on MinIO and on a stand-in for GCS" buckets
check "The newest torch" newest_torch
check "The oldest torch and transformers" oldest_torch
check "The newest vLLM and SGLang" newest_engines
check "The oldest SQLite" oldest_sqlite
[ ${#failed[@]} -eq 0 ] || { printf 'Failed: %s\n' "${failed[@]}"; exit 1; }
