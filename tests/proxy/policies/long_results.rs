//! Results that are cut into pages.

use crate::rig::*;

const CURSOR: &str = "mcp-sidecar/cursor";
const LIMIT: usize = 100;

async fn serve(rig: &Rig, script: Value) -> (Proxy, Puppet) {
    let puppet = rig.puppet(script).await;
    let profiles = json!({"default": {"maxResultChars": LIMIT}, "whole": {}});
    (
        rig.serve(json!({"s": puppet.entry()}), json!({"profiles": profiles}))
            .await,
        puppet,
    )
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

async fn read(client: &Client, cursor: &Value) -> Value {
    client
        .call("read_result", json!({"cursor": cursor}))
        .await
        .result()
        .clone()
}

/// The text of this page and of each that follows.
async fn pages(client: &Client, mut page: Value) -> Vec<String> {
    let mut texts = Vec::new();
    loop {
        let text = page["content"][0]["text"].as_str().unwrap();
        assert!(text.chars().count() <= LIMIT);
        texts.push(text.to_owned());
        let Some(cursor) = page["_meta"][CURSOR].as_str() else {
            return texts;
        };
        assert!(
            page["content"][1]["text"]
                .as_str()
                .unwrap()
                .contains(cursor)
        );
        page = read(client, &cursor.into()).await;
    }
}

#[tokio::test]
async fn the_pages_add_up_and_belong_to_their_caller() {
    let rig = Rig::new();
    let (proxy, puppet) = serve(&rig, json!({})).await;
    let lines: String = (0..30).map(|n| format!("línea {n}\r\n")).collect();
    let whole = lines + &"😀".repeat(250);
    let image = json!({"type": "image", "data": "AAAA", "mimeType": "image/png"});
    let arguments = json!({"result": {"content": [image, text_block(&whole)], "isError": true}});
    for era in ERAS {
        let client = proxy.user("u").in_era(era).await;
        // A replay is paged like the first reply.
        let key = json!({"mcp-sidecar/idempotencyKey": "k"});
        let first = client
            .call_with("s__t", arguments.clone(), key)
            .await
            .result()
            .clone();
        assert_eq!(
            (&first["content"][2], &first["isError"]),
            (&image, &json!(true))
        );
        let texts = pages(&client, first.clone()).await;
        assert!(texts.concat() == whole && texts[0].ends_with("\r\n"));

        let cursor = &first["_meta"][CURSOR];
        let others = [
            proxy.user("v"),
            proxy.user("u").header("x-mcp-thread", "other"),
        ];
        for other in others {
            assert_eq!(read(&other, cursor).await["isError"], true);
        }
        let (id, _) = cursor.as_str().unwrap().split_once('-').unwrap();
        for offset in ["2", "99999", "x"] {
            assert_eq!(
                read(&client, &format!("{id}-{offset}").into()).await["isError"],
                true
            );
        }
        if era == Modern {
            proxy.admin("DELETE", "/users/u", Value::Null).await;
            assert!(read(&client, cursor).await.to_string().contains("did run"));
        }
    }
    assert_eq!(puppet.count("tools/call"), 1);
}

#[tokio::test]
async fn a_pattern_gives_the_matching_lines_of_the_whole_result() {
    let rig = Rig::new();
    let (proxy, _puppet) = serve(&rig, json!({})).await;
    let client = proxy.client();
    let lines: String = (0..100).map(|n| format!("row {n}\n")).collect();
    let whole = format!("{lines}{0}needle{0}", "é".repeat(5000));
    let first = client
        .call("s__t", json!({"result": {"content": [text_block(&whole)]}}))
        .await;
    let cursor = &first.result()["_meta"][CURSOR];
    let matching = async |pattern: &str| {
        client
            .call("read_result", json!({"cursor": cursor, "pattern": pattern}))
            .await
    };
    assert_eq!(matching("(?i)ROW 9?1$").await.text(), "row 1\nrow 91\n");
    assert_eq!(
        pages(&client, matching("^row").await.result().clone())
            .await
            .concat(),
        lines
    );
    let excerpt = pages(&client, matching("needle").await.result().clone())
        .await
        .concat();
    assert_eq!(excerpt, format!("…{0}needle{0}…\n", "é".repeat(50)));
    assert!(matching("absent").await.text().starts_with("No line"));
    assert_eq!(matching("(").await.result()["isError"], true);
}

#[tokio::test]
async fn no_form_of_text_defeats_the_limit_and_a_short_result_is_untouched() {
    let rig = Rig::new();
    let typed = tool("t", json!({"outputSchema": {"type": "object"}}));
    let (proxy, _puppet) = serve(&rig, json!({"tools": [typed]})).await;
    let client = proxy.client();
    assert_eq!(client.names().await, ["s__t", "read_result"]);
    assert_eq!(client.tools().await[0], tool("s__t", json!({})));
    assert!(proxy.client().profile("whole").tools().await[0]["outputSchema"].is_object());

    let long = "x".repeat(3 * LIMIT);
    let structured = json!({"text": long});
    let resource = json!({"type": "resource", "resource": {"uri": "note://a", "text": long}});
    for (result, expected) in [
        (
            json!({"content": [], "structuredContent": structured}),
            structured.to_string(),
        ),
        (
            json!({"content": [text_block("ok ")], "structuredContent": structured}),
            format!("ok {structured}"),
        ),
        (
            json!({"content": [text_block(&long)], "structuredContent": structured}),
            long.clone(),
        ),
        (
            json!({"content": [text_block("a"), resource]}),
            format!("a\n{long}"),
        ),
    ] {
        let first = client.call("s__t", json!({"result": result})).await;
        assert!(!first.raw.contains(&long[..=LIMIT]));
        assert_eq!(
            pages(&client, first.result().clone()).await.concat(),
            expected
        );
        if let Some(cursor) = first.result()["_meta"].get("mcp-sidecar/structuredCursor") {
            assert_eq!(
                pages(&client, read(&client, cursor).await).await.concat(),
                structured.to_string()
            );
        }
    }
    let half_a_pair = format!(r#"{{"content":[{{"type":"text","text":"\ud83d{long}"}}]}}"#);
    assert!(
        !client
            .call("s__t", json!({"raw": half_a_pair}))
            .await
            .raw
            .contains(&long)
    );

    let fitting = format!(
        r#"{{"content": [ {{"type":"text","text":"{}"}} ],"structuredContent":{{"n":1.50}}"#,
        "\\u00e9".repeat(LIMIT)
    );
    assert!(
        client
            .call("s__t", json!({"raw": format!("{fitting}}}")}))
            .await
            .raw
            .contains(&fitting)
    );
}

#[tokio::test]
async fn a_search_that_matches_everywhere_leaves_the_result_that_it_searches() {
    let rig = Rig::new();
    let (proxy, _puppet) = serve(&rig, json!({})).await;
    let client = proxy.client();
    // Its matches would not fit beside it in the room for long results.
    let first = client.call("s__t", json!({"bytes": 25_000_000})).await;
    let cursor = &first.result()["_meta"][CURSOR];
    let search = json!({"cursor": cursor, "pattern": "x.*y|x"});
    let matches = client.call("read_result", search).await;
    assert!(matches.text().starts_with("…xxx"));
    for cursor in [cursor, &matches.result()["_meta"][CURSOR]] {
        assert!(read(&client, cursor).await["isError"].is_null());
    }
}
