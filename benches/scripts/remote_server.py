"""The Python SDK on uvicorn, for remote_calls.py: `remote_server.py HOST PORT [CERTIFICATE KEY]`.

Both have their default settings. uvicorn logs each request, and so each probe.
"""

import sys

import uvicorn

from pooling_server import server

if __name__ == "__main__":
    host, port, *tls = sys.argv[1:]
    certificate, key = tls or (None, None)
    app = server.streamable_http_app(host=host)
    uvicorn.run(app, host=host, port=int(port), ssl_certfile=certificate, ssl_keyfile=key)
