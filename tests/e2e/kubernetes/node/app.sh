# shellcheck shell=sh
# The pod's app. It calls tools through the proxy, and logs each reply on a line that starts with a label.

# call LABEL TOOL ARGUMENTS
call() {
  version=2026-07-28
  meta='{"io.modelcontextprotocol/protocolVersion": "'$version'", "io.modelcontextprotocol/clientCapabilities": {}}'
  params='{"name": "'$2'", "arguments": '$3', "_meta": '$meta'}'
  reply=$(wget -q -O - "$MCP_URL" --header 'Content-Type: application/json' \
    --header "MCP-Protocol-Version: $version" --header 'Mcp-Method: tools/call' --header "Mcp-Name: $2" \
    --post-data '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": '"$params"'}' 2>&1)
  echo "$1: $reply"
}

stopping=
trap 'stopping=yes' TERM

# It doesn't wait for the proxy, as an app shouldn't have to.
call first remote__whoami '{}'

until [ "$stopping" ]; do
  call remote remote__whoami '{}'
  call demo demo__echo '{"text": "hello"}'
  sleep 0.5
done

# A proxy that was told to stop together with the app would close its listener during the first of these calls.
call stopping demo__wait '{"seconds": 2}'
call last demo__echo '{"text": "goodbye"}'
