//! OAuth for each user: signing in through a link, and exchanging a JWT.

use crate::rig::*;

const SIGN_IN_WANTED: &str = "MCP_AUTH_REQUIRED not_sent";

async fn serve(rig: &Rig, provider: &Provider, oauth: Value) -> Proxy {
    let sidecar = json!({"auth": tenant_keys(), "publicUrl": Browser::PUBLIC_URL});
    rig.serve(json!({"s": provider.entry(oauth)}), sidecar)
        .await
}

async fn call(client: &Client) -> Reply {
    client.call("s__t", json!({})).await
}

async fn confirm(client: &Client, code: &str) -> String {
    client
        .call("s__sign_in", json!({"code": code}))
        .await
        .failure()
}

async fn sign_in(proxy: &Proxy, client: &Client, account: &str) {
    let code = Browser::new(proxy)
        .sign_in(call(client).await.sign_in_url(), account)
        .await;
    assert_eq!(confirm(client, &code).await, "");
}

#[tokio::test]
async fn each_user_calls_with_her_own_token_through_a_refresh_and_a_restart() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let proxy = serve(&rig, &provider, json!({"perUser": true})).await;
    let ann = proxy.member("acme", "ann").in_era(Legacy).await;
    let _stream = ann.listen(json!({})).await;
    assert_eq!(ann.names().await, ["s__sign_in"]);
    sign_in(&proxy, &ann, "ann").await;
    until("the change to be announced", async || {
        !ann.heard("notifications/tools/list_changed").is_empty()
    })
    .await;
    assert_eq!(ann.names().await, ["s__t"]);

    let namesake = proxy.member("globex", "ann");
    assert_eq!(namesake.names().await, ["s__sign_in"]);
    sign_in(&proxy, &namesake, "other").await;
    provider.expire("ann");
    assert_eq!(
        [call(&ann).await.text(), call(&namesake).await.text()],
        ["ann-3", "other-1"]
    );
    assert_eq!(provider.server.seen_at("/register").len(), 1);

    let nameless = proxy.member("acme", "default");
    assert!(nameless.names().await.is_empty());
    assert!(!call(&nameless).await.raw.contains("signInUrl"));
    proxy.stop(Signal::KILL).await;

    let proxy = rig.start().await;
    let (ann, namesake) = (proxy.member("acme", "ann"), proxy.member("globex", "ann"));
    assert_eq!(call(&ann).await.text(), "ann-3");
    let logout = proxy
        .admin(
            "POST",
            "/servers/s/logout?tenant=acme",
            json!({"user": "ann"}),
        )
        .await;
    assert_eq!(
        (logout.0, ann.names().await),
        (204, vec!["s__sign_in".into()])
    );
    assert_eq!(call(&namesake).await.text(), "other-1");
    proxy
        .admin("DELETE", "/users/ann?tenant=globex", Value::Null)
        .await;
    assert_eq!(call(&namesake).await.failure(), SIGN_IN_WANTED);
}

#[tokio::test]
async fn a_forwarded_link_captures_no_account() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let proxy = serve(&rig, &provider, json!({"perUser": true})).await;
    let (eve, bob) = (proxy.member("acme", "<eve>"), proxy.member("acme", "bob"));
    let link = call(&eve).await.sign_in_url().to_owned();
    assert_eq!(call(&eve).await.sign_in_url(), link);

    let mut bobs_browser = Browser::new(&proxy);
    let (_, consent) = bobs_browser.visit("GET", &link).await;
    assert!(
        consent.contains("&lt;eve&gt;") && consent.contains("<dd>read</dd>"),
        "{consent}"
    );
    let callback = bobs_browser.callback_for(&link, "bob").await;
    assert_eq!(Browser::new(&proxy).visit("POST", &link).await.0, 410);
    assert_eq!(Browser::new(&proxy).visit("GET", &callback).await.0, 403);
    let (_, page) = bobs_browser.visit("GET", &callback).await;
    assert_eq!(bobs_browser.visit("GET", &callback).await.0, 410);
    let code = &page.split_once(r#"id="code">"#).unwrap().1[..9];

    assert_eq!(call(&eve).await.failure(), SIGN_IN_WANTED);
    assert_eq!(confirm(&bob, code).await, SIGN_IN_WANTED);
    for guess in ["1", "2", "3", "4", "5", code] {
        assert_eq!(confirm(&eve, guess).await, SIGN_IN_WANTED);
    }
    assert!(provider.server.seen("tools/call").is_empty());
}

#[tokio::test]
async fn a_refused_user_is_offered_a_new_sign_in() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let proxy = serve(&rig, &provider, json!({"perUser": true})).await;
    let ann = proxy.member("acme", "ann");
    sign_in(&proxy, &ann, "ann").await;

    let refused = ann.call("s__t", json!({"write": true})).await;
    assert_eq!(ann.names().await, ["s__t", "s__sign_in"]);
    let mut browser = Browser::new(&proxy);
    assert!(
        browser
            .visit("GET", refused.sign_in_url())
            .await
            .1
            .contains("<dd>read write</dd>")
    );
    let code = browser.sign_in(refused.sign_in_url(), "ann").await;
    assert_eq!(
        confirm(&ann, &code.to_lowercase().replace('-', " ")).await,
        ""
    );
    assert_eq!(ann.names().await, ["s__t"]);

    provider.revoke("ann");
    sign_in(&proxy, &ann, "new").await;
    assert_eq!(call(&ann).await.text(), "new-1");
}

#[tokio::test]
async fn a_client_that_takes_elicitations_signs_in_within_the_call() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let proxy = serve(&rig, &provider, json!({"perUser": true})).await;
    for (era, user) in ERAS.into_iter().zip(["ann", "bob"]) {
        let answering = |answer| proxy.member("acme", user).answering(answer).in_era(era);
        let declining = answering(json!({"action": "decline"})).await;
        let refused = call(&declining).await;
        assert_eq!(
            declining.heard("elicitation/create")[0]["url"],
            refused.sign_in_url()
        );

        let code = Browser::new(&proxy)
            .sign_in(refused.sign_in_url(), user)
            .await;
        let accepting = answering(json!({"action": "accept", "content": {"code": code}})).await;
        assert_eq!(call(&accepting).await.text(), format!("{user}-1"));
    }
}

#[tokio::test]
async fn a_platform_confirms_the_code_that_comes_back_to_its_page() {
    for (oauth, who) in [
        (
            json!({"perUser": true}),
            json!({"user": "ann", "tenant": "acme"}),
        ),
        (json!(true), json!({})),
    ] {
        let (rig, provider) = (Rig::new(), Provider::start().await);
        let proxy = serve(&rig, &provider, oauth).await;
        let post = async |action: &str, body| {
            proxy
                .admin(
                    "POST",
                    &format!("/servers/s/{action}"),
                    with(who.clone(), body),
                )
                .await
        };
        let (_, answer) = post("login", json!({"returnTo": "https://app.test/done?a=1"})).await;
        let mut browser = Browser::new(&proxy);
        let callback = browser
            .callback_for(answer["signInUrl"].as_str().unwrap(), "ann")
            .await;
        let (_, end) = browser.visit("GET", &callback).await;
        let code = end.strip_prefix("https://app.test/done?a=1&code=").unwrap();

        let ann = proxy.member("acme", "ann");
        assert_eq!(call(&ann).await.failure(), SIGN_IN_WANTED);
        assert_ne!(
            post("login/confirm", json!({"code": code, "user": "bob"}))
                .await
                .0,
            204
        );
        assert_eq!(post("login/confirm", json!({"code": code})).await.0, 204);
        assert_eq!(call(&ann).await.text(), "ann-1");
        assert_eq!(post("logout", json!({})).await.0, 204);
        assert_eq!(call(&ann).await.failure(), SIGN_IN_WANTED);
    }
}

#[tokio::test]
async fn a_callers_jwt_is_exchanged_and_never_passed_on() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let oauth = json!({"grant": "token_exchange", "clientId": "proxy", "clientSecret": "secret"});
    let auth = with(tenant_keys(), json!({"jwt": provider.jwt_settings()}));
    let proxy = rig
        .serve(json!({"s": provider.entry(oauth)}), json!({"auth": auth}))
        .await;
    let with_claims = |claims| {
        proxy
            .client()
            .header("authorization", &format!("Bearer {}", provider.jwt(claims)))
    };

    let (one, two) = (
        with_claims(json!({"sub": "ann", "org": 1})),
        with_claims(json!({"sub": "ann", "org": 2})),
    );
    for (client, token) in [(&one, "ann@1-1"), (&two, "ann@2-1"), (&one, "ann@1-1")] {
        assert_eq!(call(client).await.text(), token);
    }
    let renewed = with_claims(json!({"sub": "ann", "org": 1, "jti": "next"}));
    assert_eq!(call(&renewed).await.text(), "ann@1-2");
    assert_eq!(provider.server.seen("initialize").len(), 2);

    assert_eq!(call(&with_claims(json!({"sub": "ann"}))).await.status, 401);
    assert_eq!(
        call(&proxy.member("acme", "ann")).await.failure(),
        SIGN_IN_WANTED
    );
    assert_eq!(provider.server.seen_at("/token").len(), 3);
}

#[tokio::test]
async fn calls_that_share_a_session_each_carry_the_token_of_their_own_jwt() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let oauth = json!({"grant": "token_exchange", "clientId": "proxy", "clientSecret": "secret"});
    let sidecar = json!({"auth": {"jwt": provider.jwt_settings()}, "workers": 4});
    let proxy = rig
        .serve(json!({"s": provider.entry(oauth)}), sidecar)
        .await;
    let clients = ["-read", "-write"].map(|scope| {
        let jwt = provider.jwt(json!({"sub": "ann", "org": 1, "scope": scope}));
        (
            scope,
            proxy
                .client()
                .header("authorization", &format!("Bearer {jwt}")),
        )
    });
    let callers = clients
        .iter()
        .cycle()
        .take(16)
        .map(|(scope, client)| async move {
            for _ in 0..200 {
                assert_eq!(call(client).await.text(), format!("ann{scope}@1-1"));
            }
        });
    futures_util::future::join_all(callers).await;
    assert_eq!(provider.server.seen("initialize").len(), 1);
}

#[tokio::test]
async fn a_refresh_token_that_rotates_while_the_store_is_down_is_stored_after() {
    let Some(database) = TestPostgres::start() else {
        return;
    };
    let (mut rig, provider) = (Rig::new(), Provider::start().await);
    rig.env.push(("MCP_SIDECAR_STORE", database.url()));
    let proxy = serve(&rig, &provider, json!({"perUser": true})).await;
    let ann = proxy.member("acme", "ann");
    sign_in(&proxy, &ann, "ann").await;
    call(&ann).await;

    database.stop();
    provider.expire("ann");
    assert_eq!(call(&ann).await.text(), "ann-3");
    database.resume();
    until("the new refresh token to be stored", async || {
        let query = "SELECT encode(value, 'escape') FROM mcp_sidecar_records WHERE kind = 'tokens'";
        database.sql(query).contains("MARKER-3-refresh-ann")
    })
    .await;
    assert_eq!(call(&ann).await.text(), "ann-3");
}

#[tokio::test]
async fn once_the_provider_has_forgotten_the_client_the_next_sign_in_registers_again() {
    let (rig, provider) = (Rig::new(), Provider::start().await);
    let proxy = serve(&rig, &provider, json!({"perUser": true})).await;
    let ann = proxy.member("acme", "ann");
    sign_in(&proxy, &ann, "stray").await;
    provider.expire("stray");
    sign_in(&proxy, &ann, "ann").await;
    assert_eq!(call(&ann).await.text(), "ann-1");
    assert_eq!(provider.server.seen_at("/register").len(), 2);
}
