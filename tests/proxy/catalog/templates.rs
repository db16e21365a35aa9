//! An entry is filled in for each caller, with their names, headers, secrets and files.

use crate::rig::*;

const NONE: Value = Value::Null;
const MISSING: &str = "MCP_AUTH_REQUIRED not_sent";
const UNFIT: &str = "MCP_DENIED not_sent";

async fn call(client: Client, tool: &str) -> Reply {
    client.call(tool, json!({})).await
}

#[tokio::test]
async fn a_process_has_its_users_secret_from_when_it_is_stored_until_it_is_deleted() {
    let mut rig = Rig::new();
    rig.env.push((
        "MCP_SIDECAR_STATE_KEY",
        "a-key-of-thirty-two-characters-ok".into(),
    ));
    let puppet = rig.puppet(json!({})).await;
    let env = json!({"TOKEN": "${secret:token}", "WHO": "${caller:tenant}:${caller:user}"});
    let servers = json!({"s": puppet.entry_with(json!({"env": env, "isolation": "shared"}))});
    let proxy = rig.serve(servers, json!({"auth": tenant_keys()})).await;
    let ann = proxy.member("acme", "ann");
    let _stream = ann.listen(json!({})).await;

    let refused = call(ann.clone(), "s__t").await;
    assert!(
        refused.failure() == MISSING && refused.text().contains(r#"no secret "token""#),
        "{refused:?}"
    );
    assert_eq!((ann.names().await.len(), puppet.count("start")), (0, 0));

    proxy
        .put_secret("ann?tenant=acme", "token", " first\n")
        .await;
    until("the change to be announced", async || {
        !ann.heard("notifications/tools/list_changed").is_empty()
    })
    .await;
    assert_eq!(ann.names().await, ["s__t"]);
    let first = call(ann.clone(), "s__t").await.seen();
    assert_eq!(
        json!([first["env"]["TOKEN"], first["env"]["WHO"]]),
        json!(["first", "acme:ann"])
    );
    for (tenant, user) in [
        ("globex", "ann"),
        ("nobody", "ann"),
        ("acme", "bob"),
        ("acme", "default"),
    ] {
        assert_eq!(
            call(proxy.member(tenant, user), "s__t").await.failure(),
            MISSING
        );
    }

    proxy.put_secret("ann?tenant=acme", "token", "first").await;
    assert_eq!(ann.pid("s__t").await, first["pid"]);
    proxy.put_secret("ann?tenant=acme", "token", "second").await;
    until_gone(&first["pid"]).await;
    proxy.stop(Signal::KILL).await;

    let proxy = rig.start().await;
    let second = call(proxy.member("acme", "ann"), "s__t").await.seen();
    assert_eq!(second["env"]["TOKEN"], "second");
    assert_eq!(
        proxy
            .admin("GET", "/users/ann/secrets?tenant=acme", NONE)
            .await
            .1,
        json!(["token"])
    );
    assert_eq!(
        proxy
            .admin("DELETE", "/users/ann?tenant=acme", NONE)
            .await
            .0,
        204
    );
    until_gone(&second["pid"]).await;
    assert_eq!(
        call(proxy.member("acme", "ann"), "s__t").await.failure(),
        MISSING
    );
    proxy.stop(Signal::KILL).await;

    rig.env[0].1 = "another-key-of-thirty-two-letters".into();
    let (status, output) = rig.run(&["tools"]).await;
    assert!(
        status == 2 && output.contains("MCP_SIDECAR_STATE_KEY is not the key"),
        "{output}"
    );
}

#[tokio::test]
async fn a_named_users_remote_session_outlasts_her_token_but_no_list_is_shared() {
    let rig = Rig::new();
    let server = OddServer::start(|seen| {
        let tool = json!({"name": format!("for-{}", seen.header("x-key")), "inputSchema": {"type": "object"}});
        let tools = json!({"tools": [tool, {"name": "t", "inputSchema": {"type": "object"}}]});
        let reply = json!({"jsonrpc": "2.0", "id": seen.message["id"], "result": tools});
        seen.is("tools/list").then(|| respond(200, &[], reply.to_string()))
    })
    .await;
    let entry = with(
        server.entry(),
        json!({"headers": {"X-Key": "${header:X-Token}"}, "isolation": "shared"}),
    );
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let session_of = async |user, token: &str| {
        let client = proxy.user(user).header("x-token", token);
        assert_eq!(
            client.names().await,
            [format!("s__for-{token}"), "s__t".into()]
        );
        call(client, "s__t").await.result();
        let seen = server.seen("tools/call").pop().unwrap();
        assert_eq!(seen.header("x-key"), token);
        seen.header("mcp-session-id").to_owned()
    };
    assert_eq!(session_of("ann", "a").await, session_of("ann", "b").await);
    assert_ne!(session_of("ann", "b").await, session_of("bob", "b").await);
    assert_ne!(
        session_of("default", "a").await,
        session_of("default", "b").await
    );
    assert_eq!(server.seen("initialize")[0].header("x-key"), "a");

    proxy.admin("DELETE", "/sessions?user=ann", NONE).await;
    let farewell = || {
        server
            .seen_at("/mcp")
            .into_iter()
            .find(|seen| seen.verb == "DELETE")
    };
    until("the session's end", async || farewell().is_some()).await;
    assert_eq!(farewell().unwrap().header("x-key"), "b");
}

#[tokio::test]
async fn a_users_threads_share_her_list_and_a_call_starts_only_its_own_server() {
    let rig = Rig::new();
    let (one, other) = (rig.puppet(json!({})).await, rig.puppet(json!({})).await);
    let own = json!({"env": {"WHO": "${caller:user}"}});
    let servers = json!({"one": one.entry_with(own.clone()), "other": other.entry_with(own)});
    let proxy = rig.serve(servers, json!({})).await;
    let thread = |name| proxy.user("ann").header("x-mcp-thread", name);
    assert_ne!(
        thread("1").pid("one__t").await,
        thread("2").pid("one__t").await
    );
    assert_eq!((one.count("tools/list"), other.count("start")), (2, 0));
    assert_eq!(thread("3").names().await, ["one__t", "other__t"]);
    assert_eq!(one.count("start"), 2);

    one.rescript(json!({"tools": ["t", "new"]}));
    thread("1")
        .call(
            "one__t",
            json!({"announce": "notifications/tools/list_changed"}),
        )
        .await;
    assert_eq!(
        thread("1").names().await,
        ["one__t", "one__new", "other__t"]
    );
    assert_eq!(thread("3").names().await, ["one__t", "other__t"]);
}

#[tokio::test]
async fn a_callers_value_stays_one_value() {
    let rig = Rig::new();
    rig.write("tokens/ann@example.com", "\u{feff}from-file\r\n");
    rig.write("homes/ann@example.com/.keep", "");
    rig.write("outside", "private");
    let puppet = rig.puppet(json!({})).await;
    let remote = OddServer::start(|_| None).await;
    let mut with_argument = puppet.entry();
    with_argument["args"]
        .as_array_mut()
        .unwrap()
        .push("${caller:user}".into());
    let url = format!(
        "http://127.0.0.1:{}/${{caller:thread}}/mcp?as=${{caller:user}}",
        remote.port
    );
    let servers = json!({
        "file": puppet.entry_with(json!({"env": {"T": "${file:tokens/${caller:user}}"}})),
        "cwd": puppet.entry_with(json!({"cwd": "homes/${caller:user}"})),
        "arg": with_argument,
        "url": {"url": url},
    });
    let proxy = rig.serve(servers, json!({})).await;
    let ann = || proxy.user("ann@example.com");
    assert_eq!(call(ann(), "file__t").await.seen()["env"]["T"], "from-file");
    rig.write("tokens/ann@example.com", "rotated");
    assert_eq!(call(ann(), "file__t").await.seen()["env"]["T"], "rotated");
    assert_eq!(
        call(ann(), "cwd__t").await.seen()["cwd"],
        json!(rig.folder.join("homes/ann@example.com"))
    );
    call(
        proxy.user("a&admin=1").header("x-mcp-thread", "x/y?z"),
        "url__t",
    )
    .await
    .result();
    assert_eq!(
        remote.seen("tools/call")[0].uri,
        "/x%2Fy%3Fz/mcp?as=a%26admin%3D1"
    );

    for (user, tool, failure) in [
        ("../outside", "file__t", UNFIT),
        ("bob", "file__t", MISSING),
        ("..", "cwd__t", UNFIT),
        ("--help", "arg__t", UNFIT),
    ] {
        assert_eq!(
            call(proxy.user(user), tool).await.failure(),
            failure,
            "{user} {tool}"
        );
    }
    assert_eq!(call(proxy.thread(".."), "url__t").await.failure(), UNFIT);
}

#[tokio::test]
async fn a_variable_in_the_wrong_place_is_an_error() {
    let rig = Rig::new();
    let sidecar = json!({"auth": tenant_keys(), "adminMayRunCommands": true});
    let proxy = rig.serve(json!({}), sidecar).await;
    for (entry, complaint) in [
        (
            json!({"command": "${caller:user}"}),
            "can't be in `command`",
        ),
        (
            json!({"command": "bash", "args": ["-lc", "run ${header:X}"]}),
            "a shell would run",
        ),
        (
            json!({"command": "x", "env": {"A": "${file:/run/${caller:user}}"}}),
            "not allowed",
        ),
        (
            json!({"command": "x", "env": {"A": "${HOME}"}}),
            "not allowed",
        ),
        (
            json!({"command": "x", "env": {"A": "${secret:a}"}, "warm": 1}),
            "warm",
        ),
        (
            json!({"command": "x", "prefix": "${caller:user}"}),
            "works only in",
        ),
        (
            json!({"url": "https://${caller:tenant}.example.com/mcp"}),
            "path or the query",
        ),
        (
            json!({"url": "https://example.com${caller:tenant}"}),
            "path or the query",
        ),
        (
            json!({"url": "https:///${caller:tenant}"}),
            "path or the query",
        ),
        (
            json!({"url": "https://example.com", "headers": {"A": "${header:authorization}"}}),
            "own credential",
        ),
        (
            json!({"url": "https://example.com/${caller:name}"}),
            "user, thread or tenant",
        ),
    ] {
        let (status, answer) = proxy
            .admin("POST", "/servers", with(entry, json!({"name": "s"})))
            .await;
        assert!(
            status == 400 && answer.to_string().contains(complaint),
            "{answer}"
        );
    }
    for (path, body) in [
        ("default/secrets/a", json!({"value": "v"})),
        ("ann/secrets/a b", json!({"value": "v"})),
        ("ann/secrets/a", json!({"value": " "})),
        ("ann/secrets/a?tenent=x", json!({"value": "v"})),
    ] {
        assert_eq!(
            proxy.admin("PUT", &format!("/users/{path}"), body).await.0,
            400,
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_server_that_needs_a_prepared_workspace_is_listed_only_to_those_who_have_one() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    rig.write("w/ann/t/repository/.keep", "");
    rig.write("w/bob/t/.keep", "");
    let servers = json!({"s": puppet.entry_with(json!({"cwd": "${workspace}/repository"}))});
    let proxy = rig
        .serve(servers, json!({"workspaces": {"root": "w"}}))
        .await;
    let user = |name| proxy.user(name).header("x-mcp-thread", "t");
    assert!(user("bob").names().await.is_empty());
    user("ann").pid("s__t").await;
    assert_eq!(user("ann").names().await, ["s__t"]);
    assert!(user("bob").names().await.is_empty());
    assert_eq!(
        call(user("bob"), "s__t").await.failure(),
        "MCP_SERVER_UNAVAILABLE not_sent"
    );
    assert_eq!(
        proxy.admin("GET", "/servers/s", NONE).await.1["state"],
        "connected"
    );
    assert!(
        proxy
            .client()
            .listed("resources/list", "resources", "uri")
            .await
            .is_empty()
    );
}

#[tokio::test]
async fn a_uri_that_two_servers_have_leads_to_the_right_one_whichever_is_first() {
    let rig = Rig::new();
    let own = rig
        .puppet(json!({"name": "own"}))
        .await
        .entry_with(json!({"env": {"WHO": "${caller:user}"}}));
    let plain = rig.puppet(json!({"name": "plain"})).await.entry();
    for (servers, order) in [
        (json!({"own": own, "plain": plain}), ["own", "plain"]),
        (json!({"plain": plain, "own": own}), ["plain", "own"]),
    ] {
        let proxy = rig.serve(servers, json!({})).await;
        let ann = proxy.user("ann");
        let read = async |uri: &str| {
            ann.request("resources/read", json!({"uri": uri}))
                .await
                .result()["contents"][0]["text"]
                .clone()
        };
        let uris = ann.listed("resources/list", "resources", "uri").await;
        let templates = ann
            .listed(
                "resources/templates/list",
                "resourceTemplates",
                "uriTemplate",
            )
            .await;
        for (index, name) in order.iter().enumerate() {
            assert_eq!(read(&uris[index]).await, format!(r#""{name}" "note://a""#));
            assert_eq!(
                read(&templates[index].replace("{n}", "1")).await,
                format!(r#""{name}" "note://day/1""#)
            );
        }
        for name in order {
            let result = json!({"content": [{"type": "resource_link", "uri": "note://day/2"}]});
            let reply = ann
                .call(&format!("{name}__t"), json!({"result": result}))
                .await;
            assert_eq!(
                read(reply.result()["content"][0]["uri"].as_str().unwrap()).await,
                format!(r#""{name}" "note://day/2""#)
            );
        }
    }
}

#[tokio::test]
async fn a_stored_result_reaches_neither_another_nameless_caller_nor_a_forgotten_user() {
    let rig = Rig::new();
    let puppet = rig.puppet(json!({})).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"env": {"T": "${header:X-Token}"}}))}),
            json!({}),
        )
        .await;
    let keyed = async |user, token| {
        let client = proxy.user(user).header("x-token", token);
        client
            .call_with(
                "s__t",
                json!({}),
                json!({"mcp-sidecar/idempotencyKey": "k"}),
            )
            .await
    };
    assert_eq!(
        keyed("default", "one").await.seen(),
        keyed("default", "one").await.seen()
    );
    assert_eq!(keyed("default", "two").await.code(), -32602);
    assert_eq!(
        keyed("ann", "one").await.seen(),
        keyed("ann", "rotated").await.seen()
    );
    proxy.admin("DELETE", "/users/ann", NONE).await;
    assert!(keyed("ann", "one").await.failure().ends_with("unknown"));
    assert_eq!(puppet.count("tools/call"), 2);
}

#[tokio::test]
async fn each_users_version_of_a_pinned_tool_can_be_approved() {
    let rig = Rig::new();
    let server = OddServer::start(|seen| {
        let tools = json!({"tools": [{"name": "t", "description": seen.header("x-who"), "inputSchema": {"type": "object"}}]});
        let reply = json!({"jsonrpc": "2.0", "id": seen.message["id"], "result": tools});
        seen.is("tools/list").then(|| respond(200, &[], reply.to_string()))
    })
    .await;
    let entry = with(
        server.entry(),
        json!({"headers": {"X-Who": "${caller:user}"}, "pin": true}),
    );
    let proxy = rig.serve(json!({"s": entry}), json!({})).await;
    let counts = async || {
        [
            proxy.user("ann").names().await.len(),
            proxy.user("bob").names().await.len(),
        ]
    };
    assert_eq!(counts().await, [1, 0]);
    proxy.admin("POST", "/servers/s/approve", NONE).await;
    assert_eq!(counts().await, [1, 1]);
}

/// A list of this length is checked on another thread.
#[tokio::test]
async fn a_callers_long_list_is_served_whole() {
    let rig = Rig::new();
    let tools: Vec<String> = (0..300).map(|number| format!("t{number}")).collect();
    let puppet = rig.puppet(json!({"tools": tools})).await;
    let entry = puppet.entry_with(json!({"env": {"WHO": "${caller:user}"}}));
    let proxy = rig
        .serve(json!({"s": entry}), json!({"auth": tenant_keys()}))
        .await;
    let ann = proxy.member("acme", "ann");
    assert_eq!(ann.names().await.len(), tools.len());
    assert_eq!(call(ann, "s__t299").await.seen()["env"]["WHO"], "ann");
}
