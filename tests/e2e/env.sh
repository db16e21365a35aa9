# shellcheck shell=bash
# Goes to this folder, and puts what `install` installed on the PATH. Scripts source this file.
# A relative path must survive the change of folder.
[ -z "${MCP_SIDECAR_BIN:-}" ] || MCP_SIDECAR_BIN=$(realpath "$MCP_SIDECAR_BIN")
cd "$(dirname "${BASH_SOURCE[0]}")" || exit
root=$(cd ../.. && pwd)
export E2E_TOOLS=${E2E_TOOLS:-$root/target/e2e}
export PATH=$E2E_TOOLS/python/bin:$E2E_TOOLS/conda/bin:$PWD/node_modules/.bin:$PATH:/usr/sbin
export PYTHONDONTWRITEBYTECODE=1
