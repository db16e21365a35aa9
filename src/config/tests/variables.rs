//! Values that come from the environment or from another file.

use super::*;

#[test]
fn variables_are_resolved_escaped_or_named() {
    let entry = r#"{"command": "c", "args": ["$CARGO_PKG_NAME", "echo $HOME", "$${X}", "${UNSET:-${CARGO_PKG_NAME}}", "$5", "{a}"]}"#;
    assert_eq!(
        one(entry),
        "s: c|mcp-sidecar|echo $HOME|${X}|mcp-sidecar|$5|{a}"
    );
    for (text, named) in [
        ("${UNSET}", "UNSET is not set"),
        ("Bearer $UNSET", "UNSET is not set"),
        ("${process.env.X}", "is not a variable"),
        ("${input:api-key}", "MCP_SIDECAR_INPUT_API_KEY"),
        ("${file:/no/such}", "/no/such"),
        ("${workspace}", "workspaces.root"),
        ("${open", "not closed"),
    ] {
        assert!(
            one(&format!(r#"{{"command": "c", "args": ["{text}"]}}"#)).contains(named),
            "{text}"
        );
    }
}

#[test]
fn an_env_file_is_taken_literally() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(".env");
    for (text, expected) in [
        (
            "# note\nA=p$ss # why\nexport B = \"a b#\"\r\nC='${NOPE}'\nD=\n",
            "s: c A=p$ss B=a b# C=${NOPE} D=",
        ),
        (
            "A=\"a\" # the \"prod\" one\nB='b' # it's\nC=\"c\";\nD=\"{\"d\":1}\"",
            r#"s: c A=a B=b C=c D={"d":1}"#,
        ),
        (
            "KEY=\"one\ntwo \\\" three\"\nB=b",
            "s: c B=b KEY=one\ntwo \" three",
        ),
        ("A=\"C:\\dir\\\"\nB=\"b\"", r"s: c A=C:\dir\ B=b"),
        (
            "A='pa'#ss'\nB=\"{\"c\":\"#fff\"}\"\nC='c'#d",
            r##"s: c A=pa'#ss B={"c":"#fff"} C=c"##,
        ),
        ("A='open\nB='b'", "line 1 of"),
        ("A=a\n\nnothing\nB=b", "line 3 of"),
        ("A='open\nB=b", "line 1 of"),
    ] {
        std::fs::write(&path, text).unwrap();
        let read = one(&serde_json::json!({"command": "c", "envFile": path}).to_string());
        assert!(
            read == expected || (expected.starts_with("line") && read.contains(expected)),
            "{read}"
        );
    }
}
