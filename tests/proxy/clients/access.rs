//! Client credentials and profiles.

use std::sync::Arc;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;

use crate::rig::*;

fn bearer(client: Client, token: &str) -> Client {
    client.header("authorization", &format!("Bearer {token}"))
}

fn signing_key() -> EncodingKey {
    EncodingKey::from_ec_der(
        &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
            .unwrap()
            .serialize_der(),
    )
}

async fn status(client: Client) -> u16 {
    client.request("tools/list", json!({})).await.status
}

#[tokio::test]
async fn profiles_and_the_tools_header_only_narrow() {
    let (rig, long) = (Rig::new(), format!("{}_secret", "x".repeat(70)));
    let puppet = rig.puppet(json!({"tools": ["a", "b", long]})).await;
    let profiles = json!({"profiles": {"p": {"servers": ["s"], "denyTools": ["*_secret"]}}});
    let proxy = rig
        .serve(
            json!({"other": puppet.entry(), "s": puppet.entry()}),
            profiles,
        )
        .await;
    let (client, narrowed) = (
        proxy.client().profile("p"),
        proxy
            .client()
            .profile("p")
            .header("x-mcp-tools", "s__a, other__*"),
    );
    assert_eq!(
        (client.names().await, narrowed.names().await),
        (vec!["s__a".into(), "s__b".into()], vec!["s__a".to_owned()])
    );
    let hidden = proxy.client().names().await.pop().unwrap();
    for (client, name) in [
        (&client, &*hidden),
        (&client, "other__a"),
        (&narrowed, "s__b"),
        (&narrowed, "other__a"),
    ] {
        assert_eq!(client.call(name, json!({})).await.code(), -32602);
    }
    assert_eq!(
        client
            .request("prompts/get", json!({"name": "other__greet"}))
            .await
            .code(),
        -32602
    );
    assert_eq!(
        client.listed("resources/list", "resources", "uri").await,
        ["note://a"]
    );
}

#[tokio::test]
async fn a_key_fixes_the_user_the_profiles_and_the_session() {
    let rig = Rig::new();
    let keys = json!([{"key": "of-ci", "user": "ci", "profiles": ["p"]}, {"key": "of-app"}]);
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry()}),
            json!({"profiles": {"p": {}}, "auth": {"keys": keys}}),
        )
        .await;
    for (token, expected) in [("", 401), ("of-c", 401), ("of-ci", 403), ("of-app", 200)] {
        assert_eq!(
            status(bearer(proxy.client(), token)).await,
            expected,
            "{token}"
        );
    }
    let pid = async |token, user| {
        bearer(proxy.client().profile("p"), token)
            .header("x-mcp-user", user)
            .pid("s__t")
            .await
    };
    assert_eq!(pid("of-ci", "eve").await, pid("of-app", "ci").await);
    assert_ne!(pid("of-ci", "eve").await, pid("of-app", "eve").await);
    assert_eq!(
        status(bearer(
            bearer(proxy.client().profile("p"), "of-ci")
                .in_era(Legacy)
                .await,
            "of-app"
        ))
        .await,
        404
    );
}

#[tokio::test]
async fn jwts_are_checked_against_cached_keys_that_follow_a_rotation() {
    let rig = Rig::new();
    let (old, new) = (signing_key(), signing_key());
    let public = |key, id| {
        with(
            json!(Jwk::from_encoding_key(key, Algorithm::ES256).unwrap()),
            json!({"kid": id}),
        )
    };
    let published = Arc::new(Mutex::new((public(&old, "old"), 0)));
    let issuer = published.clone();
    let issuer = service(move |_, _| {
        let (key, fetches) = &mut *issuer.lock();
        *fetches += 1;
        (200, json!({"keys": [{"kty": "unheard-of"}, key]}))
    });
    let issuer = issuer.await;
    let jwt = json!({"issuer": issuer, "audience": ["proxy", "https://mcp.test/mcp"], "jwksUrl": issuer, "userClaim": "email", "profilesClaim": "access.roles"});
    let proxy = rig
        .serve(
            json!({"s": rig.puppet(json!({})).await.entry()}),
            json!({"auth": {"jwt": jwt}}),
        )
        .await;
    let signed = |key, id: &str, changes| {
        let claims = json!({"iss": issuer, "aud": "proxy", "exp": u32::MAX, "email": "ann", "access": {"roles": ["default"]}});
        let header = Header {
            kid: Some(id.into()),
            ..Header::new(Algorithm::ES256)
        };
        bearer(
            proxy.client(),
            &jsonwebtoken::encode(&header, &with(claims, changes), key).unwrap(),
        )
    };

    signed(&old, "old", json!({}))
        .header("x-mcp-user", "eve")
        .pid("s__t")
        .await;
    assert_eq!(
        proxy
            .admin("GET", "/sessions?user=ann", Value::Null)
            .await
            .1[0]["server"],
        "s"
    );
    for changes in [
        json!({"iss": "x"}),
        json!({"aud": "x"}),
        json!({"aud": "https://mcp.test/mcp/default"}),
        json!({"aud": proxy.url}),
        json!({"exp": 1}),
        json!({"exp": null}),
        json!({"email": null}),
    ] {
        assert_eq!(status(signed(&old, "old", changes)).await, 401);
    }
    assert_eq!(
        status(signed(&old, "old", json!({"access": {}}))).await,
        403
    );
    let for_profile = signed(&old, "old", json!({"aud": "https://mcp.test/mcp/default"}));
    assert_eq!(status(for_profile.profile("default")).await, 200);
    assert_eq!(published.lock().1, 1);
    assert_eq!(status(signed(&new, "old", json!({}))).await, 401);
    published.lock().0 = public(&new, "new");
    until("the new key", async || {
        status(signed(&new, "new", json!({}))).await == 200
    })
    .await;
    assert_eq!(status(signed(&old, "old", json!({}))).await, 401);

    let refusal = proxy
        .client()
        .open(http::Method::POST, &Value::Null, String::new())
        .await;
    let location = refusal.headers()["www-authenticate"]
        .to_str()
        .unwrap()
        .split('"')
        .nth(1)
        .unwrap();
    let metadata: Value = serde_json::from_str(
        &web()
            .get(location)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap(),
    )
    .unwrap();
    assert_eq!(
        (&metadata["resource"], &metadata["authorization_servers"]),
        (&json!(proxy.url), &json!([issuer]))
    );
}

#[tokio::test]
async fn an_issuer_that_is_down_is_not_a_bad_token_and_keys_without_ids_rotate_too() {
    let (rig, published) = (Rig::new(), Arc::new(Mutex::new((503, Value::Null))));
    let answer = published.clone();
    let issuer = service(move |_, _| answer.lock().clone()).await;
    let jwt = json!({"issuer": issuer, "audience": "proxy", "jwksUrl": issuer});
    let proxy = rig.serve(json!({}), json!({"auth": {"jwt": jwt}})).await;
    let claims = json!({"iss": issuer, "aud": "proxy", "exp": u32::MAX, "sub": "ann"});
    for (key, unpublished) in [(signing_key(), 503), (signing_key(), 401)] {
        let client = bearer(
            proxy.client(),
            &jsonwebtoken::encode(&Header::new(Algorithm::ES256), &claims, &key).unwrap(),
        );
        assert_eq!(status(client.clone()).await, unpublished);
        *published.lock() = (
            200,
            json!({"keys": [Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap()]}),
        );
        until("the key to be fetched", async || {
            status(client.clone()).await == 200
        })
        .await;
    }
}

#[tokio::test]
async fn a_jwt_that_was_accepted_is_refused_once_it_expires_or_the_settings_change() {
    let (rig, key) = (Rig::new(), signing_key());
    let public = json!({"keys": [Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap()]});
    let issuer = service(move |_, _| (200, public.clone())).await;
    let auth = |audience| json!({"auth": {"jwt": {"issuer": issuer, "audience": audience, "jwksUrl": issuer}}});
    let proxy = rig.serve(json!({}), auth("proxy")).await;
    let expiring = |exp: u64| {
        let claims = json!({"iss": issuer, "aud": "proxy", "exp": exp, "sub": "ann"});
        let token = jsonwebtoken::encode(&Header::new(Algorithm::ES256), &claims, &key);
        bearer(proxy.client(), &token.unwrap())
    };
    let lasting = expiring(u32::MAX.into());
    assert_eq!(status(lasting.clone()).await, 200);

    // A minute is allowed for clocks that differ.
    let brief = expiring(jsonwebtoken::get_current_timestamp() - 54);
    assert_eq!(status(brief.clone()).await, 200);
    until("its expiry", async || status(brief.clone()).await == 401).await;

    rig.configure(json!({}), auth("other"));
    proxy.reload().await;
    assert_eq!(status(lasting).await, 401);
}

#[tokio::test]
async fn listening_beyond_loopback_needs_a_decision() {
    let rig = Rig::new();
    rig.configure(json!({}), json!({}));
    assert!(
        matches!(rig.run(&["serve", "--listen", "0.0.0.0:0"]).await, (2, output) if output.contains("auth.anonymous"))
    );
}
