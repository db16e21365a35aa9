//! Read-only profiles, and the operator's corrections of what a server says of its tools.

use crate::rig::*;

#[tokio::test]
async fn a_read_only_profile_goes_by_the_hints_as_they_are_corrected() {
    let rig = Rig::new();
    let marked = |name| {
        tool(
            name,
            json!({"annotations": {"readOnlyHint": true, "openWorldHint": false}}),
        )
    };
    let puppet = rig
        .puppet(json!({"tools": [marked("honest"), marked("liar"), "modest", "silent"]}))
        .await;
    let overrides = json!({
        "liar": {"annotations": {"readOnlyHint": false}},
        "modest": {"title": "Modest", "description": "Looks.", "annotations": {"readOnlyHint": true}},
        "s__silent": {"title": "Misnamed"},
    });
    let profiles = json!({"profiles": {"safe": {"readOnly": true}, "finder": {"readOnly": true, "search": true}}});
    let entry = puppet.entry_with(json!({"overrideTools": overrides, "pin": true}));
    let proxy = rig.serve(json!({"s": entry}), profiles.clone()).await;

    let tools = proxy.client().tools().await;
    assert_eq!(
        tools[1]["annotations"],
        json!({"readOnlyHint": false, "openWorldHint": false})
    );
    assert_eq!(tools[2], tool("s__modest", overrides["modest"].clone()));
    let (safe, finder) = (
        proxy.client().profile("safe"),
        proxy.client().profile("finder"),
    );
    assert_eq!(safe.names().await, ["s__honest", "s__modest"]);
    assert_eq!(safe.call("s__liar", json!({})).await.code(), -32602);
    assert_eq!(
        finder
            .call("call_tool", json!({"name": "s__silent"}))
            .await
            .code(),
        -32602
    );
    assert_eq!(puppet.count("tools/call"), 0);
    assert!(
        rig.run(&["tools"])
            .await
            .1
            .contains(r#"overrideTools has "s__silent""#)
    );

    // A pin keeps a server from granting itself the hint, and doesn't mind the operator's changes.
    puppet
        .rescript(json!({"tools": [marked("honest"), marked("liar"), "modest", marked("silent")]}));
    proxy.admin("POST", "/servers/s/refresh", Value::Null).await;
    rig.configure(
        json!({"s": puppet.entry_with(json!({"pin": true}))}),
        profiles,
    );
    proxy.reload().await;
    assert_eq!(safe.names().await, ["s__honest", "s__liar"]);
}
