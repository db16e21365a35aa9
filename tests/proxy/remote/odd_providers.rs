//! OAuth providers that differ from the textbook.

use std::collections::HashMap;
use std::process::Stdio;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::rig::*;

/// The fields of a request's query, or else of its form.
fn fields(seen: &Seen) -> HashMap<String, String> {
    let encoded = seen.uri.query().map_or(&seen.body[..], str::as_bytes);
    url::form_urlencoded::parse(encoded).into_owned().collect()
}

/// A server that is also its own provider. `changes` holds members to lay over its `metadata`,
/// `client` and `token`, and text to add to its `redirect`. `ORIGIN` stands for its own.
async fn provider(changes: Value) -> OddServer {
    OddServer::start(move |seen| {
        let origin = format!("http://{}", seen.header("host"));
        let document = |status, name: &str, usual: Value| {
            let changed = with(usual, changes.get(name).cloned().unwrap_or(json!({})));
            respond(status, &[], changed.to_string().replace("ORIGIN", &origin))
        };
        Some(match seen.uri.path() {
            "/mcp" if seen.header("authorization") == "Bearer access" => return None,
            "/mcp" => respond(401, &[], ""),
            "/.well-known/oauth-protected-resource" => {
                let metadata = json!({"resource": "ORIGIN", "authorization_servers": ["ORIGIN/common/v2.0"], "scopes_supported": ["notes"]});
                document(200, "", metadata)
            }
            "/common/v2.0/.well-known/openid-configuration" => {
                let metadata = json!({
                    "issuer": "ORIGIN/common/v2.0", "authorization_endpoint": "ORIGIN/authorize",
                    "token_endpoint": "ORIGIN/token", "registration_endpoint": "ORIGIN/register",
                });
                document(200, "metadata", metadata)
            }
            "/register" => document(201, "client", json!({"client_id": "app"})),
            "/authorize" | "/other-authorize" => {
                let fields = fields(seen);
                let more = changes["redirect"].as_str().unwrap_or_default().replace("ORIGIN", &origin);
                let location = format!("{}?code=c&state={}{more}", fields["redirect_uri"], fields["state"]);
                respond(302, &[("location", &location)], "")
            }
            "/token" if fields(seen).contains_key("refresh_token") => document(400, "", json!({"error": "invalid_target"})),
            "/token" => document(200, "token", json!({"access_token": "access"})),
            _ => respond(404, &[], ""),
        })
    })
    .await
}

/// Plays the person and their browser. Returns why the sign-in failed, or else nothing.
async fn sign_in(rig: &Rig, server: &OddServer, oauth: Value) -> String {
    rig.configure(
        json!({"s": with(server.entry(), json!({"oauth": oauth}))}),
        json!({}),
    );
    let mut command = rig.command(&["login", "s"]);
    command
        .env("BROWSER", "true")
        .stderr(Stdio::piped())
        .stdout(Stdio::null());
    let mut login = command.spawn().unwrap();
    let mut lines = BufReader::new(login.stderr.take().unwrap()).lines();
    let mut complaint = String::new();
    while let Some(line) = lines.next_line().await.unwrap() {
        if line.trim().starts_with("http") {
            web().get(line.trim()).send().await.unwrap();
        } else if line.contains("Can't") {
            complaint = line;
        }
    }
    assert_eq!(login.wait().await.unwrap().success(), complaint.is_empty());
    complaint
}

#[tokio::test]
async fn entra_works_with_its_issuer_template_and_no_resource() {
    let changes = json!({"metadata": {"issuer": "ORIGIN/{tenantid}/v2.0"}, "redirect": "&iss=ORIGIN/1234/v2.0"});
    let server = provider(changes).await;
    let rig = Rig::new();
    let oauth =
        json!({"clientId": "app", "resource": false, "redirectUri": "http://localhost/back"});
    assert_eq!(sign_in(&rig, &server, oauth).await, "");
    for path in ["/authorize", "/token"] {
        let fields = fields(&server.seen_at(path)[0]);
        assert!(
            !fields.contains_key("resource")
                && fields["redirect_uri"].starts_with("http://localhost:")
        );
    }
    assert_eq!(rig.run(&["call", "s__t"]).await, (0, "ok\n".into()));
}

#[tokio::test]
async fn the_secret_is_sent_in_the_way_that_was_registered() {
    for (method, secret, is_in_header, is_in_form) in [
        ("client_secret_basic", "s", true, false),
        ("client_secret_post", "s", false, true),
        ("client_secret_basic", "", false, false),
    ] {
        let server = provider(
            json!({"client": {"client_secret": secret, "token_endpoint_auth_method": method}}),
        )
        .await;
        assert_eq!(sign_in(&Rig::new(), &server, json!(true)).await, "");
        let request = &server.seen_at("/token")[0];
        assert_eq!(request.headers.contains_key("authorization"), is_in_header);
        assert_eq!(fields(request).contains_key("client_secret"), is_in_form);
        assert!(request.header("user-agent").starts_with("mcp-sidecar/"));
    }
}

#[tokio::test]
async fn the_config_overrides_what_is_discovered() {
    let server = provider(json!({})).await;
    let oauth = json!({
        "clientId": "app", "clientSecret": "secret", "authMethod": "client_secret_post", "resource": "api://notes",
        "authorizationUrl": format!("http://127.0.0.1:{}/other-authorize", server.port),
    });
    assert_eq!(sign_in(&Rig::new(), &server, oauth).await, "");
    assert_eq!(
        fields(&server.seen_at("/other-authorize")[0])["resource"],
        "api://notes"
    );
    assert_eq!(
        fields(&server.seen_at("/token")[0])["client_secret"],
        "secret"
    );
}

#[tokio::test]
async fn an_unsafe_provider_or_redirect_is_refused() {
    for (changes, expected) in [
        (
            json!({"metadata": {"code_challenge_methods_supported": ["plain"]}}),
            "S256",
        ),
        (
            json!({"metadata": {"issuer": "http://{tenantid}/common/v2.0"}}),
            "issuer mismatch",
        ),
        (
            json!({"redirect": "&iss=http://other.test&error=planted"}),
            "issuer mismatch",
        ),
    ] {
        let server = provider(changes).await;
        let complaint = sign_in(&Rig::new(), &server, json!(true)).await;
        assert!(
            complaint.contains(expected) && !complaint.contains("planted"),
            "{complaint}"
        );
        assert!(server.seen_at("/token").is_empty());
    }
}

#[tokio::test]
async fn an_odd_token_reply_is_taken_and_a_refused_refresh_asks_for_a_sign_in() {
    let token =
        json!({"access_token": "stale", "refresh_token": "r", "expires_in": "3600", "scope": null});
    let server = provider(json!({"token": token})).await;
    let rig = Rig::new();
    assert_eq!(sign_in(&rig, &server, json!(true)).await, "");
    let (_, output) = rig.run(&["call", "s__t"]).await;
    assert!(
        output.starts_with("MCP_AUTH_REQUIRED") && output.contains("invalid_target"),
        "{output}"
    );
}

#[tokio::test]
async fn client_credentials_use_the_discovered_resource_and_scope() {
    let server = provider(json!({})).await;
    let oauth = json!({"grant": "client_credentials", "clientId": "app", "clientSecret": "secret"});
    assert_eq!(sign_in(&Rig::new(), &server, oauth).await, "");
    let form = fields(&server.seen_at("/token")[0]);
    assert_eq!(
        form["resource"],
        format!("http://127.0.0.1:{}", server.port)
    );
    assert_eq!(form["scope"], "notes");
}

#[tokio::test]
async fn a_provider_with_a_wrong_issuer_works_once_its_endpoints_are_given() {
    let server = provider(json!({"metadata": {"issuer": "ORIGIN/1234/v2.0"}})).await;
    let complaint = sign_in(&Rig::new(), &server, json!({"clientId": "app"})).await;
    assert!(complaint.contains("oauth.authorizationUrl"), "{complaint}");

    let origin = format!("http://127.0.0.1:{}", server.port);
    let oauth = json!({"clientId": "app", "authorizationUrl": format!("{origin}/authorize"), "tokenUrl": format!("{origin}/token")});
    assert_eq!(sign_in(&Rig::new(), &server, oauth).await, "");
    let asked = fields(&server.seen_at("/authorize")[0]);
    assert_eq!((&*asked["scope"], &asked["resource"]), ("notes", &origin));
}

#[tokio::test]
async fn redirects_and_untidy_challenges_do_not_stop_a_grant() {
    let server = OddServer::start(|seen| {
        let origin = format!("http://{}", seen.header("host"));
        let document = |value: Value| respond(200, &[], format!("\u{feff}{value}"));
        let challenges = [
            ("www-authenticate", "Basic realm=\"expiré\""),
            ("www-authenticate", "Bearer resource_metadata=\"/about\", scope=\"notes\""),
        ];
        Some(match seen.uri.path() {
            path @ ("/mcp" | "/token") => respond(307, &[("location", &format!("{path}/"))], ""),
            "/mcp/" if seen.header("authorization") == "Bearer access" => return None,
            "/mcp/" if seen.verb == http::Method::GET => respond(401, &challenges, ""),
            "/mcp/" => respond(405, &[], ""),
            "/about" => document(json!({"resource": origin, "authorization_servers": ["/realm"]})),
            "/realm/.well-known/openid-configuration" => {
                document(json!({"issuer": format!("{origin}/realm/"), "token_endpoint": format!("{origin}/token")}))
            }
            "/token/" => document(json!({"access_token": "access"})),
            _ => respond(404, &[], ""),
        })
    })
    .await;
    let oauth =
        json!({"grant": "client_credentials", "clientId": "app", "clientSecret": "a~b/c+="});
    assert_eq!(sign_in(&Rig::new(), &server, oauth).await, "");

    let request = &server.seen_at("/token/")[0];
    assert_eq!(fields(request)["scope"], "notes");
    let credentials = BASE64_STANDARD.encode("app:a~b/c%2B=");
    assert_eq!(
        request.header("authorization"),
        format!("Basic {credentials}")
    );
}

#[tokio::test]
async fn a_token_that_the_server_quotes_is_masked() {
    let server = OddServer::start(|seen| match seen.uri.path() {
        "/token" => Some(respond(200, &[], r#"{"access_token": "planted"}"#)),
        _ => Some(respond(
            200,
            &[],
            seen.error(-32000, seen.header("authorization")),
        )),
    })
    .await;
    let token_url = format!("http://127.0.0.1:{}/token", server.port);
    let oauth = json!({"grant": "refresh_token", "refreshToken": "r", "tokenUrl": token_url});
    let rig = Rig::new();
    rig.configure(
        json!({"s": with(server.entry(), json!({"oauth": oauth}))}),
        json!({}),
    );
    let (_, output) = rig.run(&["call", "s__t"]).await;
    assert!(
        output.contains("Bearer ***") && !output.contains("planted"),
        "{output}"
    );
}

#[tokio::test]
async fn an_entrys_headers_go_to_oauth_endpoints_on_its_own_origin_and_no_other() {
    let elsewhere = provider(json!({})).await;
    let token_url = format!("http://127.0.0.1:{}/token", elsewhere.port);
    let discovered = provider(json!({"metadata": {"token_endpoint": token_url}})).await;
    let (own, configured) = (provider(json!({})).await, provider(json!({})).await);
    let grant = json!({"grant": "client_credentials", "clientId": "app", "clientSecret": "s"});
    for (server, oauth) in [
        (&own, grant.clone()),
        (&discovered, grant.clone()),
        (&configured, with(grant, json!({"tokenUrl": token_url}))),
    ] {
        let entry = with(
            server.entry(),
            json!({"oauth": oauth, "headers": {"X-Edge": "pass"}}),
        );
        let rig = Rig::new();
        rig.configure(json!({"s": entry}), json!({}));
        assert_eq!(rig.run(&["call", "s__t"]).await, (0, "ok\n".into()));
    }
    for path in ["/.well-known/oauth-protected-resource", "/token"] {
        assert_eq!(own.seen_at(path)[0].header("x-edge"), "pass");
    }
    let strangers = elsewhere.seen_at("/token");
    assert_eq!(
        [0, 1].map(|index| strangers[index].header("x-edge")),
        ["", ""]
    );
}

#[tokio::test]
async fn a_callers_jwt_is_exchanged_on_its_behalf_as_entra_wants() {
    let (rig, issuer) = (Rig::new(), Provider::start().await);
    let server = provider(json!({})).await;
    let oauth = json!({"grant": "jwt_bearer", "clientId": "app", "clientSecret": "s"});
    let servers = json!({"s": with(server.entry(), json!({"oauth": oauth}))});
    let proxy = rig
        .serve(servers, json!({"auth": {"jwt": issuer.jwt_settings()}}))
        .await;
    let jwt = issuer.jwt(json!({"sub": "ann", "org": 1}));
    let ann = proxy
        .client()
        .header("authorization", &format!("Bearer {jwt}"));
    assert_eq!(ann.call("s__t", json!({})).await.text(), "ok");

    let form = fields(&server.seen_at("/token")[0]);
    assert_eq!(
        form["grant_type"],
        "urn:ietf:params:oauth:grant-type:jwt-bearer"
    );
    assert_eq!(
        [&form["assertion"], &form["requested_token_use"]],
        [&jwt, "on_behalf_of"]
    );
    assert!(!form.contains_key("resource"));
}
