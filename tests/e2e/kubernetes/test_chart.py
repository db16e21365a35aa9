"""The Helm chart, against a real API server and the real binary."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kubernetes.chart import CHART, RELEASE, Objects, Pod, contents, every_option, only, render, run, template
from kubernetes.cluster import Cluster, start_cluster
from rig import DEMO, E2E, TOOLS, Rig, free_port, http, until

NAME = f"{RELEASE}-mcp-sidecar"
OPEN_GATEWAY = ["--set=mode=gateway", "--set=config.sidecar.auth.anonymous=true"]
STORE = f"--values={CHART}/ci/store-values.yaml"
CLAIM = {"persistentVolumeClaim": {"claimName": "shared"}}
OPENSHIFT = "--api-versions=security.openshift.io/v1"
DEFAULT_IDS = {"runAsUser": 65532, "runAsGroup": 65532, "fsGroup": 65532}
SHARED_KINDS = {"ConfigMap", "Secret", "Deployment", "PodMonitor", "PrometheusRule"}
GATEWAY_KINDS = {"Service", "HorizontalPodAutoscaler", "PodDisruptionBudget", "NetworkPolicy"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    rig = Rig(tmp_path_factory.mktemp("cluster"))
    try:
        yield start_cluster(rig)
    finally:
        # Nothing in it is worth a graceful shutdown's seconds.
        for process in rig.processes:
            process.kill()
        rig.close()


@pytest.fixture(scope="module")
def parent(tmp_path_factory: pytest.TempPathFactory) -> Path:
    charts = shutil.copytree(CHART.parent, tmp_path_factory.mktemp("parent") / "charts")
    run("helm", "dependency", "update", "--skip-refresh", charts / "example-agent")
    return charts / "example-agent"


def free_ports() -> dict[str, Any]:
    return {"ports": {"mcp": free_port(), "ops": free_port()}}


def users_secrets(client_key: str = "first-key") -> Objects:
    """The Secrets that the values in ci/ refer to."""
    secrets = {
        "tokens": {"client": client_key, "server": "from-a-file", "state": "a-state-key-for-tests-0123456789abcdef"},
        "variables": {"API_TOKEN": "from-env"},
    }
    return {("Secret", name): {"kind": "Secret", "stringData": data} for name, data in secrets.items()}


def variables(objects: Objects) -> dict[str, Any]:
    """The proxy's environment: each name's value, or where that comes from."""
    spec = only(objects, "Deployment")["spec"]["template"]["spec"]
    env = spec.get("initContainers", spec["containers"])[0]["env"]
    assert len({it["name"] for it in env}) == len(env)
    return {it["name"]: it.get("value", it.get("valueFrom")) for it in env}


def config_of(objects: Objects) -> Any:
    return json.loads(contents(objects["ConfigMap", NAME])["proxy-config.json"])


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize(("shape", "kinds"), [("sidecar", SHARED_KINDS), ("gateway", SHARED_KINDS | GATEWAY_KINDS)])
def test_a_shape_with_every_option_is_admitted(cluster: Cluster, shape: str, kinds: set[str]) -> None:
    run("helm", "lint", "--strict", CHART, *every_option(shape), STORE)
    admitted = cluster.admit(template(*every_option(shape), STORE))
    assert {line.split("/")[0].split(".")[0] for line in admitted.splitlines()} == {kind.lower() for kind in kinds}


def test_the_defaults_and_the_parent_chart_are_admitted(cluster: Cluster, parent: Path) -> None:
    assert f"deployment.apps/{NAME} created" in cluster.admit(template())
    for workspaces in ("true", "false"):
        manifests = template(f"--set=mcp-sidecar.workspaces.enabled={workspaces}", chart=parent)
        assert f"deployment.apps/{RELEASE} created" in cluster.admit(manifests)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("securityContext.runAsNonRoot=false", "would violate PodSecurity"),
        ("podSpec.nodeSelecter.a=b", "unknown field"),
    ],
)
def test_the_cluster_refuses_what_it_is_there_to_catch(cluster: Cluster, setting: str, complaint: str) -> None:
    manifests = template(f"--set={setting}")
    with pytest.raises(AssertionError, match=complaint):
        cluster.admit(manifests)


@pytest.mark.parametrize(
    ("settings", "is_warned"),
    [
        ("gateway.replicas=1", False),
        ("gateway.replicas=2", True),
        ("gateway.replicas=1,gateway.autoscaling.enabled=true", True),
        ("gateway.replicas=2,store.existingSecret=database", False),
    ],
)
def test_the_notes_say_what_several_replicas_lose(cluster: Cluster, settings: str, is_warned: bool) -> None:
    notes = cluster.helm("install", "noted", CHART, *OPEN_GATEWAY, f"--set={settings}", "--dry-run=server")
    assert ("they share no state" in notes) == is_warned


def test_a_misspelt_key_fails_an_upgrade_and_leaves_the_config(cluster: Cluster) -> None:
    cluster.helm("install", "typo", CHART, "--set=config.mcpServers.a.command=server")
    before = cluster.kubectl("get", "configmap", "typo-mcp-sidecar", "-o", "json")
    for setting, key in [("sidecar.maxSesions=9", "maxSesions"), ("mcpServers.b.comand=server", "command")]:
        with pytest.raises(AssertionError, match=key):
            cluster.helm("upgrade", "typo", CHART, "--reuse-values", f"--set=config.{setting}")
    assert cluster.kubectl("get", "configmap", "typo-mcp-sidecar", "-o", "json") == before


def test_an_upgrade_keeps_the_secrets_and_a_config_edit_keeps_the_pods(cluster: Cluster) -> None:
    def live(kind: str) -> Any:
        return json.loads(cluster.kubectl("get", kind, "live-mcp-sidecar", "-o", "json"))

    cluster.helm("install", "live", CHART, *OPEN_GATEWAY)
    secrets, pods = contents(live("secret")), live("deployment")["spec"]["template"]
    cluster.helm("upgrade", "live", CHART, *OPEN_GATEWAY, "--set=config.mcpServers.added.command=server")

    assert "added" in json.loads(contents(live("configmap"))["proxy-config.json"])["mcpServers"]
    assert live("deployment")["spec"]["template"] == pods
    assert contents(live("secret")) == secrets
    assert len(secrets["session-key"]) >= 32 and secrets["session-key"] != secrets["admin-token"]


@pytest.mark.parametrize(("shape", "host"), [("sidecar", "127.0.0.1"), ("gateway", "0.0.0.0")])
def test_what_is_rendered_runs_the_proxy(rig: Rig, shape: str, host: str) -> None:
    values = free_ports()
    objects = render(*every_option(shape), values=values) | users_secrets()
    pod = Pod(rig, objects)
    assert {"name": "MCP_SIDECAR_LISTEN", "value": f"{host}:{values['ports']['mcp']}"} in pod.container["env"]

    proxy = pod.start()
    until(lambda: pod.probe("readiness") == 200, "the readiness probe")
    assert pod.probe("liveness") == 200
    reply = proxy.call("demo__echo", {"text": "hello"}, headers=bearer("first-key") | {"X-Mcp-User": "ada"})
    assert reply["result"]["content"][0]["text"] == "hello"
    assert Path(pod.localize("/workspaces/ada/default")).is_dir()
    assert Path(pod.localize("/var/lib/mcp-sidecar/state.db")).is_file()
    admin_token = contents(objects["Secret", NAME])["admin-token"]
    assert http("GET", f"{proxy.ops}/api/v1/servers", headers=bearer(admin_token))[0] == 200

    monitor, labels = only(objects, "PodMonitor")["spec"], only(objects, "Deployment")["spec"]["template"]["metadata"]
    assert monitor["selector"]["matchLabels"].items() <= labels["labels"].items()
    [endpoint] = monitor["podMetricsEndpoints"]
    assert (
        "mcp_sidecar_build_info" in http("GET", f"http://127.0.0.1:{pod.ports[endpoint['port']]}{endpoint['path']}")[1]
    )


@pytest.mark.parametrize("flags", [[], OPEN_GATEWAY], ids=["sidecar", "gateway"])
def test_a_default_install_has_a_store_that_is_up(rig: Rig, flags: list[str]) -> None:
    proxy = Pod(rig, render(*flags, values=free_ports())).start()
    until(lambda: proxy.metric("mcp_sidecar_store_up") == 1, "the store")


def test_a_running_gateway_takes_an_edited_config_and_a_rotated_key(rig: Rig) -> None:
    values = free_ports()
    pod = Pod(rig, render(*every_option("gateway"), values=values) | users_secrets())
    proxy = pod.start()

    edited = values | {"config": {"mcpServers": {"added": DEMO}}}
    pod.sync(render(*every_option("gateway"), values=edited) | users_secrets("second-key"))
    until(lambda: "result" in proxy.call("added__now", headers=bearer("second-key")), "the new server and key")
    assert http("POST", proxy.url, {}, bearer("first-key"))[0] == 401


def test_a_parent_charts_app_finds_the_proxy_at_mcp_url(rig: Rig, parent: Path) -> None:
    pod = Pod(rig, render(values={"mcp-sidecar": free_ports()}, chart=parent))
    proxy = pod.start()
    assert pod.container in pod.spec["initContainers"] and pod.container["restartPolicy"] == "Always"
    assert {"name": "MCP_URL", "value": proxy.url} in pod.spec["containers"][0]["env"]
    assert proxy.call("demo__echo", {"text": "hello"})["result"]["content"][0]["text"] == "hello"


def test_the_app_is_held_back_while_a_required_server_is_down(rig: Rig) -> None:
    config = {"mcpServers": {"vital": {"command": "/bin/false", "required": True}}}
    pod = Pod(rig, render(values=free_ports() | {"config": config}))
    pod.spawn()
    until(lambda: pod.probe("liveness") == 200, "the liveness probe")
    assert pod.probe("startup") == 503

    pod.sync(render(values={"config": {"mcpServers": {"vital": DEMO | {"required": True}}}}))
    until(lambda: pod.probe("startup") == 200, "the startup probe")


@pytest.mark.parametrize("auth", [{}, {"keys": []}, {"anonymous": False}, {"anonymous": "False"}])
def test_an_open_gateway_is_refused(auth: Any) -> None:
    with pytest.raises(AssertionError, match="set config.sidecar.auth.keys"):
        template(values={"mode": "gateway", "config": {"sidecar": {"auth": auth}}})


def workspaces_on(volume: Any) -> dict[str, Any]:
    return {"workspaces": {"enabled": True, "volume": volume}}


def workspaces_in(root: str, volume: Any = CLAIM, **mount: str) -> dict[str, Any]:
    """Workspaces that only the config names, beside a volume at /data."""
    return {
        "config": {"sidecar": {"work_spaces": {"Root": root}}},
        "extraVolumes": [{"name": "data", **volume}],
        "extraVolumeMounts": [{"name": "data", "mountPath": "/data/", **mount}],
    }


@pytest.mark.parametrize(
    ("values", "place"),
    [
        (workspaces_on({}), "/workspaces (emptyDir)"),
        (workspaces_on({}) | {"existingConfigMap": "mine"}, "/workspaces (emptyDir)"),
        (workspaces_on({}) | workspaces_in("${ROOT}"), "/workspaces (emptyDir)"),
        (workspaces_on({"ephemeral": {"volumeClaimTemplate": {}}}), "/workspaces (ephemeral)"),
        (workspaces_on({"hostPath": {"path": "/srv"}}), "/workspaces (hostPath)"),
        (workspaces_on(CLAIM) | workspaces_in("/tmp/work"), "/tmp/work (emptyDir)"),
        (workspaces_in("/data/work", {}), "/data/work (emptyDir)"),
        (workspaces_in("/data", subPathExpr="$(POD)"), "/data (a subPathExpr)"),
        (workspaces_in("/database"), "/database (no volume)"),
        (workspaces_in("work"), "work (no volume)"),
    ],
)
def test_replicas_with_workspaces_of_their_own_are_refused(values: Any, place: str) -> None:
    for replicas in ["gateway.replicas=2", "gateway.replicas=1,gateway.autoscaling.enabled=true"]:
        with pytest.raises(AssertionError, match=f"{re.escape(place)} is not shared.*ReadWriteMany"):
            template(*OPEN_GATEWAY, f"--set={replicas}", values=values)
    template(*OPEN_GATEWAY, "--set=gateway.replicas=1", values=values)
    template("--set=sidecar.replicas=2", values=values)


@pytest.mark.parametrize(
    "values",
    [
        workspaces_on(CLAIM),
        workspaces_on({"nfs": {"server": "files.invalid", "path": "/"}}),
        workspaces_in("/data"),
        workspaces_in("/tmp/data/work", mountPath="/tmp/data"),
        workspaces_in("${ROOT}"),
    ],
)
def test_replicas_may_share_their_workspaces(values: Any) -> None:
    template(*OPEN_GATEWAY, values=values)


@pytest.mark.parametrize(
    "setting", ["gateway.replica=3", "mode=gatway", "config.sidecar.listen=[::]:80", "config.sidecar.drainTimeout=soon"]
)
def test_the_schema_refuses_a_mistake(setting: str) -> None:
    with pytest.raises(AssertionError, match="don't meet the specifications of the schema"):
        template(f"--set={setting}")


@pytest.mark.parametrize(
    ("drain", "seconds"),
    [("25s", 25), ("2m30s", 150), (90, 90), (0.5, 1), ("90", 90), ("1 hour 2min 500ms", 3721), ("${DRAIN}", 25)],
)
def test_the_grace_period_outlasts_the_pre_stop_sleep_and_the_drain(drain: Any, seconds: int) -> None:
    objects = render(*OPEN_GATEWAY, values={"config": {"sidecar": {"drain_timeout": drain}}})
    spec = only(objects, "Deployment")["spec"]["template"]["spec"]
    pre_stop = spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert spec["terminationGracePeriodSeconds"] == pre_stop + seconds + 10


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ([], DEFAULT_IDS),
        ([OPENSHIFT], {}),
        ([OPENSHIFT, *OPEN_GATEWAY], {}),
        ([OPENSHIFT, "--set=openshift=null"], {}),
        (["--set=openshift=true"], {}),
        ([OPENSHIFT, "--set=openshift=false"], DEFAULT_IDS),
        ([OPENSHIFT, "--set=podSpec.securityContext.runAsUser=1000680001"], {"runAsUser": 1000680001}),
    ],
)
def test_openshift_is_left_to_assign_the_ids(cluster: Cluster, flags: list[str], ids: dict[str, int]) -> None:
    spec = only(render(*flags), "Deployment")["spec"]["template"]["spec"]
    assert spec["securityContext"] == ids | {"fsGroupChangePolicy": "OnRootMismatch"}
    for container in spec.get("initContainers", []) + spec["containers"]:
        assert not DEFAULT_IDS.keys() & container["securityContext"].keys()
    cluster.admit(template(*flags))


def test_a_parent_chart_has_no_ids_on_openshift(parent: Path) -> None:
    assert "runAsUser: 65532" in template(chart=parent)
    assert "65532" not in template(OPENSHIFT, chart=parent)


def test_a_network_policy_with_no_peers_admits_nobody() -> None:
    objects = render(*OPEN_GATEWAY, values={"gateway": {"networkPolicy": {"enabled": True, "scrapers": []}}})
    assert only(objects, "NetworkPolicy")["spec"]["ingress"] == [
        {"ports": [{"port": 7300}], "from": [{"podSelector": {}}]}
    ]


def test_a_users_own_config_and_secret_replace_the_charts() -> None:
    objects = render(values={"mode": "gateway", "existingConfigMap": "my-config", "existingSecret": "my-keys"})
    assert {kind for kind, _ in objects} == {"Deployment", "Service"}
    spec = only(objects, "Deployment")["spec"]["template"]["spec"]
    assert {"name": "my-config"} in [volume.get("configMap") for volume in spec["volumes"]]
    sources = [variable["valueFrom"] for variable in spec["containers"][0]["env"] if "valueFrom" in variable]
    assert {source["secretKeyRef"]["name"] for source in sources} == {"my-keys"}


def test_the_chart_reads_the_config_in_any_spelling() -> None:
    settings = {"Auth": {"Anonymous": "true"}, "TLS": {"cert": "c", "key": "k"}, "work_spaces": {"mount-as": "/mnt"}}
    config = {"context_servers": {"docs": {"url": "https://docs.invalid"}}, "Sidecar": settings}
    objects = render(values={"mode": "gateway", "workspaces": {"enabled": True, "volume": CLAIM}, "config": config})
    assert objects["Service", NAME]["spec"]["ports"][0]["appProtocol"] == "https"
    with_root = settings | {"work_spaces": {"mount-as": "/mnt", "root": "/workspaces"}}
    assert config_of(objects) == config | {"Sidecar": with_root}


def test_a_gateway_has_a_service_for_the_ops_port_that_is_never_public() -> None:
    objects = render(*OPEN_GATEWAY, "--set=gateway.service.type=LoadBalancer")
    ops, pod = objects["Service", f"{NAME}-ops"]["spec"], only(objects, "Deployment")["spec"]["template"]
    assert ops["type"] == "ClusterIP" and ops["selector"].items() <= pod["metadata"]["labels"].items()
    [port] = ops["ports"]
    assert {"name": port["targetPort"], "containerPort": 7301} in pod["spec"]["containers"][0]["ports"]
    assert ("Service", f"{NAME}-ops") not in render(*OPEN_GATEWAY, "--set=gateway.opsService.enabled=false")


def test_the_longest_name_leaves_room_for_the_ops_service(cluster: Cluster) -> None:
    assert f"service/{'n' * 59}-ops created" in cluster.admit(
        template(*OPEN_GATEWAY, f"--set=fullnameOverride={'n' * 63}")
    )


@pytest.mark.parametrize(
    "values",
    [
        {"store": {"existingSecret": "database"}},
        {"config": {"sidecar": {"store": "${file:/secrets/database/url}"}}},
        {"env": [{"name": "MCP_SIDECAR_STORE", "value": "postgres://database.invalid/mcp"}]},
    ],
)
def test_with_a_store_replicas_reach_each_other_and_need_no_affinity(values: Any) -> None:
    policy = {"enabled": True, "clients": [], "scrapers": [], "egress": [{"ports": [{"port": 5432}]}]}
    objects = render(*OPEN_GATEWAY, values=values | {"gateway": {"networkPolicy": policy}})
    assert variables(objects)["MCP_SIDECAR_STATE_NAME"] == f"agents/{NAME}"
    assert variables(objects)["MCP_SIDECAR_ADVERTISE"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    assert objects["Service", NAME]["spec"]["sessionAffinity"] == "None"

    rules, replicas = only(objects, "NetworkPolicy")["spec"], only(objects, "Deployment")["spec"]["selector"]
    assert rules["ingress"] == [{"ports": [{"port": 7300}], "from": [{"podSelector": replicas}]}]
    assert {"ports": [{"port": 7300}], "to": [{"podSelector": replicas}]} in rules["egress"]


def test_without_a_store_the_state_keeps_its_name_and_clients_their_replica() -> None:
    objects = render(*OPEN_GATEWAY)
    assert not {"MCP_SIDECAR_STORE", "MCP_SIDECAR_STATE_NAME", "MCP_SIDECAR_ADVERTISE"} & variables(objects).keys()
    assert objects["Service", NAME]["spec"]["sessionAffinity"] == "ClientIP"


def test_a_sidecar_shares_a_store_and_advertises_nothing() -> None:
    env = variables(render(STORE, "--set=stateKey.existingSecret=mcp-state"))
    assert env["MCP_SIDECAR_STORE"] == {"secretKeyRef": {"name": "database", "key": "uri"}}
    assert env["MCP_SIDECAR_STATE_KEY"] == {"secretKeyRef": {"name": "mcp-state", "key": "key"}}
    assert "MCP_SIDECAR_STATE_NAME" in env and "MCP_SIDECAR_ADVERTISE" not in env


def test_the_previous_state_key_is_passed_only_while_it_is_named() -> None:
    name, new = "MCP_SIDECAR_PREVIOUS_STATE_KEY", "--set=stateKey.existingSecret=new"
    env = variables(render(new, "--set=previousStateKey.existingSecret=old"))
    assert env["MCP_SIDECAR_STATE_KEY"] == {"secretKeyRef": {"name": "new", "key": "key"}}
    assert env[name] == {"secretKeyRef": {"name": "old", "key": "key"}}
    own = {"previousStateKey": {"existingSecret": "old"}, "env": [{"name": name, "value": "mine"}]}
    assert variables(render(new, values=own))[name] == "mine"
    assert name not in variables(render(new))
    assert name not in variables(render(new, "--set=previousStateKey=null"))


def test_a_users_own_state_name_and_address_win() -> None:
    own = [{"name": "MCP_SIDECAR_ADVERTISE", "value": "replica.invalid:7300"}]
    env = variables(render(*OPEN_GATEWAY, STORE, values={"env": own, "config": {"sidecar": {"state_name": "mine"}}}))
    assert "MCP_SIDECAR_STATE_NAME" not in env and env["MCP_SIDECAR_ADVERTISE"] == "replica.invalid:7300"


def test_the_container_has_a_memory_limit_and_the_pool_is_left_to_the_proxy() -> None:
    config = {"mcpServers": {"a": {"command": "server"}}}
    objects = render(values={"config": config})
    [proxy] = only(objects, "Deployment")["spec"]["template"]["spec"]["initContainers"]
    assert "memory" in proxy["resources"]["limits"]
    assert config_of(objects) == config


def test_stdio_session_memory_is_accepted_with_a_note(cluster: Cluster) -> None:
    install = ["install", "sized", str(CHART), "--dry-run=server"]
    assert "stdioSessionMemory has no effect" in cluster.helm(*install, "--set=stdioSessionMemory=40Mi")
    assert "stdioSessionMemory" not in cluster.helm(*install)


def descendants(pid: int) -> list[int]:
    listed = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [it for child in map(int, " ".join(listed).split()) for it in (child, *descendants(child))]


def pss_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024


@pytest.mark.parametrize("name", ["memory", "filesystem", "everything", "git", "npx", "uvx"])
def test_a_real_servers_memory_is_counted_with_all_its_processes(rig: Rig, name: str) -> None:
    """With `-s`, this prints the figures of docs/kubernetes.md."""
    run("git", "init", "--quiet", rig.folder)
    status = ("git_status", {"repo_path": str(rig.folder)})
    calls: dict[str, tuple[list[Any], str, Any]] = {
        "memory": (["mcp-server-memory"], "read_graph", {}),
        "filesystem": (["mcp-server-filesystem", rig.folder], "list_allowed_directories", {}),
        "everything": (["mcp-server-everything"], "echo", {"message": "hello"}),
        "git": ([TOOLS / "git-server/bin/mcp-server-git"], *status),
        "npx": (["npx", "--offline", "--no-update-notifier", "@modelcontextprotocol/server-memory"], "read_graph", {}),
        "uvx": (["uvx", "--offline", "--no-index", "--find-links", TOOLS / "wheels", "mcp-server-git"], *status),
    }
    argv, tool, arguments = calls[name]
    server = {"command": list(map(str, argv)), "cwd": str(E2E), "env": {"HOME": str(rig.folder)}, "required": True}
    proxy = rig.proxy({"mcpServers": {name: server}})
    for thread in range(9):
        assert not proxy.call(f"{name}__{tool}", arguments, headers={"X-MCP-Thread": str(thread)})["result"].get(
            "isError"
        )

    def counted_mib() -> float:
        return proxy.metric("mcp_sidecar_server_memory_bytes", server=name) / 2**20

    def actual_mib() -> float:
        return sum(map(pss_mib, descendants(proxy.process.pid)))

    # PSS varies with what else runs, and the proxy's figure is a moment old.
    until(lambda: counted_mib() == pytest.approx(actual_mib(), rel=0.05), "the proxy's figure to match the kernel's")
    print(f"{name}: {actual_mib() / proxy.metric('mcp_sidecar_sessions'):.0f} MiB for each session")
