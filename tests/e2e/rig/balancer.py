"""nginx as a round-robin load balancer, with no stickiness."""

from collections.abc import Iterable

from rig import Rig, free_port, http, until

# Without `non_idempotent`, nginx tries the next replica only if it could not send a POST to the first.
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream replicas { %s }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_next_upstream error timeout;
        }
    }
}
"""


def start_balancer(rig: Rig, replica_ports: Iterable[int]) -> int:
    """Returns its port. It passes over a replica's port while nothing listens there."""
    port, servers = free_port(), " ".join(f"server 127.0.0.1:{it} max_fails=0;" for it in replica_ports)
    (rig.folder / "nginx.conf").write_text(NGINX % (servers, port))
    rig.spawn("nginx", ["nginx", "-p", rig.folder, "-c", "nginx.conf", "-e", "stderr"])
    until(lambda: http("GET", f"http://127.0.0.1:{port}/mcp")[0], "nginx")
    return port
