//! OAuth to servers.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::rig::*;

/// An authorization server whose refresh tokens work once. It issues `access-1`, `access-2` and so on.
#[derive(Default)]
struct Issuer {
    origin: String,
    resource: Value,
    issued: usize,
    forms: Vec<HashMap<String, String>>,
    is_down: bool,
}

impl Issuer {
    async fn start() -> Arc<Mutex<Self>> {
        let issuer = Arc::new(Mutex::new(Self::default()));
        let served = issuer.clone();
        let origin = service(move |path, body| served.lock().answer(path, body)).await;
        issuer.lock().origin = origin;
        issuer
    }

    fn answer(&mut self, path: &str, body: &str) -> (u16, Value) {
        let ((path, query), origin) = (path.split_once('?').unwrap_or((path, body)), &self.origin);
        let form: HashMap<String, String> = url::form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect();
        match path {
            "/resource" => (
                200,
                json!({"resource": self.resource, "authorization_servers": [origin]}),
            ),
            "/.well-known/oauth-authorization-server" => {
                let endpoints = ["authorization", "token", "registration"]
                    .map(|name| (format!("{name}_endpoint"), format!("{origin}/{name}")));
                (
                    200,
                    with(
                        endpoints.into_iter().collect(),
                        json!({"issuer": origin, "code_challenge_methods_supported": ["S256"]}),
                    ),
                )
            }
            "/registration" => (201, json!({"client_id": "registered", "redirect_uris": []})),
            "/authorization" => (
                302,
                json!(format!(
                    "{}?code=c&state={}",
                    form["redirect_uri"], form["state"]
                )),
            ),
            "/token" if self.is_down => (503, json!({})),
            "/token"
                if form
                    .get("refresh_token")
                    .is_some_and(|token| *token != format!("refresh-{}", self.issued)) =>
            {
                (400, json!({"error": "invalid_grant"}))
            }
            "/token" => {
                self.issued += 1;
                self.forms.push(form);
                let [access, refresh] =
                    ["access", "refresh"].map(|kind| format!("{kind}-{}", self.issued));
                (
                    200,
                    json!({"access_token": access, "refresh_token": refresh, "token_type": "Bearer", "expires_in": 3600}),
                )
            }
            _ => (404, json!({})),
        }
    }
}

fn accept_only(puppet: &Puppet, number: usize) {
    puppet.rescript(json!({"accepts": [format!("Bearer access-{number}")]}));
}

async fn protected_server(rig: &Rig) -> (Arc<Mutex<Issuer>>, Puppet) {
    let issuer = Issuer::start().await;
    let challenge = format!(
        r#"Bearer resource_metadata="{}/resource""#,
        issuer.lock().origin
    );
    let puppet = rig
        .puppet(json!({"transport": "http", "challenge": challenge, "noStream": true}))
        .await;
    issuer.lock().resource = puppet.entry()["url"].clone();
    accept_only(&puppet, 1);
    (issuer, puppet)
}

/// Plays the person and their browser.
async fn sign_in(rig: &Rig, server: &str) {
    let mut login = rig
        .command(&["login", server])
        .env("BROWSER", "true")
        .stderr(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(login.stderr.take().unwrap()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        assert!(!line.starts_with("Can't"), "{line}");
        if line.trim().starts_with("http") {
            web().get(line.trim()).send().await.unwrap();
        }
    }
    assert!(login.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_sign_in_and_a_sign_out_take_effect_without_a_restart() {
    let rig = Rig::new();
    let (issuer, puppet) = protected_server(&rig).await;
    let proxy = rig
        .serve(
            json!({"s": puppet.entry_with(json!({"oauth": true}))}),
            json!({}),
        )
        .await;
    let refused = proxy.client().call("s__t", json!({})).await;
    assert_eq!(
        (
            refused.failure().as_str(),
            refused.text().contains("mcp-sidecar login s")
        ),
        ("MCP_AUTH_REQUIRED not_sent", true)
    );
    assert!(
        refused.result()["_meta"]["mcp-sidecar/error"]["retryAfterMs"].as_u64() > Some(120_000)
    );

    sign_in(&rig, "s").await;
    assert!(issuer.lock().forms[0].contains_key("code_verifier"));
    proxy.client().until_names(&["s__t"]).await;
    accept_only(&puppet, 2);
    proxy.client().call("s__t", json!({})).await.seen();
    assert_eq!(
        (
            puppet.count("tools/call"),
            issuer.lock().forms[1]["client_id"].as_str()
        ),
        (1, "registered")
    );

    assert_eq!(rig.run(&["logout", "s"]).await.0, 0);
    until("the sign-out", async || {
        proxy.client().call("s__t", json!({})).await.failure() == "MCP_AUTH_REQUIRED not_sent"
    })
    .await;
}

#[tokio::test]
async fn a_rotating_token_is_refreshed_once_across_processes_and_survives_an_outage() {
    let rig = Rig::new();
    let (issuer, puppet) = protected_server(&rig).await;
    let oauth = json!({"grant": "refresh_token", "refreshToken": "refresh-0", "tokenUrl": format!("{}/token", issuer.lock().origin)});
    let proxies = [
        rig.serve(
            json!({"s": puppet.entry_with(json!({"oauth": oauth}))}),
            json!({}),
        )
        .await,
        rig.start().await,
    ];
    let race = async || {
        join_all((0..12).map(async |n: usize| {
            proxies[n % 2]
                .client()
                .call("s__t", json!({}))
                .await
                .failure()
        }))
        .await
        .concat()
    };
    for number in 1..=3 {
        accept_only(&puppet, number);
        assert_eq!(
            (race().await, issuer.lock().issued),
            (String::new(), number)
        );
    }
    issuer.lock().is_down = true;
    accept_only(&puppet, 4);
    assert_eq!(race().await, "MCP_SERVER_UNAVAILABLE not_sent".repeat(12));
    issuer.lock().is_down = false;
    until("the issuer to be tried again", async || {
        race().await.is_empty()
    })
    .await;
    assert_eq!(issuer.lock().issued, 4);
}

#[tokio::test]
async fn client_credentials_find_their_endpoint_and_carry_the_audience() {
    let rig = Rig::new();
    let (issuer, puppet) = protected_server(&rig).await;
    let oauth = json!({"grant": "client_credentials", "clientId": "id", "clientSecret": "secret", "scope": "a b", "audience": "api"});
    rig.configure(
        json!({"s": puppet.entry_with(json!({"oauth": oauth}))}),
        json!({}),
    );
    assert_eq!(
        [
            rig.run(&["call", "s__t"]).await.0,
            rig.run(&["call", "s__t"]).await.0
        ],
        [0, 0]
    );
    let [form] = &issuer.lock().forms[..] else {
        panic!("not one token request")
    };
    assert_eq!(
        ["grant_type", "scope", "audience"].map(|key| &*form[key]),
        ["client_credentials", "a b", "api"]
    );
}

#[tokio::test]
async fn tokens_are_dropped_when_their_server_goes_moves_or_stops_using_oauth() {
    let rig = Rig::new();
    let (issuer, puppet) = protected_server(&rig).await;
    let proxy = rig.serve(json!({}), json!({})).await;
    let moved = json!({"url": format!("{}/", puppet.entry()["url"].as_str().unwrap())});
    for (name, verb, body) in [
        ("a", "DELETE", Value::Null),
        ("b", "PATCH", moved),
        ("c", "PATCH", json!({"oauth": false})),
    ] {
        proxy
            .admin(
                "POST",
                "/servers",
                puppet.entry_with(json!({"name": name, "oauth": true})),
            )
            .await;
        sign_in(&rig, name).await;
        let token = format!("access-{}", issuer.lock().issued);
        let is_stored = || {
            String::from_utf8_lossy(&std::fs::read(rig.folder.join("state/state.db")).unwrap())
                .contains(&token)
        };
        until("the token to be stored", async || is_stored()).await;
        assert!(
            proxy.admin(verb, &format!("/servers/{name}"), body).await.0 < 300 && !is_stored(),
            "{name}"
        );
    }
}
