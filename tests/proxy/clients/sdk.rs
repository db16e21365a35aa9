//! rmcp as an independent client in front of the proxy, and as an independent server behind it.

use rmcp::model::{CallToolRequestParams, ProtocolVersion};
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use rmcp::{ClientLifecycleMode, ClientServiceExt};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::rig::*;

#[tokio::test]
async fn rmcp_clients_of_both_eras_and_transports_reach_rmcp_servers_of_both() {
    let rig = Rig::new();
    let mut remote = tokio::process::Command::new(example("conformance-server"));
    let mut remote = remote
        .arg("0")
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let port = BufReader::new(remote.stdout.take().unwrap())
        .lines()
        .next_line()
        .await
        .unwrap()
        .unwrap();
    let (url, mut servers) = (format!("http://127.0.0.1:{port}/mcp"), json!({}));
    for protocol in ["auto", "legacy", "modern"] {
        servers[format!("stdio-{protocol}")] =
            json!({"command": example("conformance-server"), "protocol": protocol});
        servers[format!("http-{protocol}")] = json!({"url": url, "protocol": protocol});
    }
    let proxy = rig.serve(servers.clone(), json!({})).await;

    let modern = ClientLifecycleMode::Discover {
        preferred_versions: vec![ProtocolVersion::V_2026_07_28],
    };
    for lifecycle in [ClientLifecycleMode::Initialize, modern] {
        let http = StreamableHttpClientTransport::with_client(
            web(),
            StreamableHttpClientTransportConfig::with_uri(&*proxy.url),
        );
        let (stdio, _) = TokioChildProcess::builder(rig.command(&["serve", "--stdio"]))
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap();
        for client in [
            ().serve_with_lifecycle(http, lifecycle.clone()).await,
            ().serve_with_lifecycle(stdio, lifecycle).await,
        ] {
            let client = client.unwrap();
            let tools = client.list_all_tools().await.unwrap();
            for server in servers.as_object().unwrap().keys() {
                let name = format!("{server}__test_simple_text");
                assert!(tools.iter().any(|tool| tool.name == name));
                let result = client
                    .call_tool(CallToolRequestParams::new(name))
                    .await
                    .unwrap();
                assert_eq!(
                    json!(result.content),
                    json!([{"type": "text", "text": "Plain text."}])
                );
            }
            client.cancel().await.unwrap();
        }
    }

    // A remote server that speaks both eras is spoken to in each caller's own.
    let sessions = proxy
        .admin("GET", "/sessions?server=http-auto", Value::Null)
        .await
        .1;
    let mut eras: Vec<_> = sessions
        .as_array()
        .unwrap()
        .iter()
        .map(|session| session["era"].as_str().unwrap())
        .collect();
    eras.sort();
    assert_eq!(eras, ["legacy", "modern"]);
}
