//! Secrets in an entry are masked wherever it is shown.

use super::*;

#[test]
fn secrets_in_arguments_are_masked_in_every_usual_form() {
    let args = [
        "DATABASE_URI=postgresql://u:MARKER@h/db",
        "--db-url=postgres://u:MARKER1@h",
        "--header=Authorization: Bearer MARKER2",
        "--env=API_KEY=MARKER3",
        "https://h/mcp?key=MARKER4%3D",
        "https://MARKER5@h/r",
        r#"{"region":"eu","apiKey":"MARKER6"}"#,
        "Server=h;Password=MARKER7",
        "foo --token MARKER8",
        "Authorization: Token MARKER9",
        "Authorization: bearer MARKER10",
        "--password=correct horse MARKER11.",
        "postgresql://app:a;b#c/MARKER12@db/x",
        "Uid=u;Pwd=MARKER13;",
        "Cookie: id=MARKER14",
        "https://h:8080/@scope/name",
        "@scope/token-server",
        "/home/keys",
    ];
    for (number, arg) in args
        .map(|arg| arg.replace("MARKER", "SECRET-"))
        .iter()
        .enumerate()
    {
        let config =
            parse(serde_json::json!({"s": {"command": "c", "args": [arg, "visible"]}}).to_string())
                .unwrap();
        let shown = &config.servers[0].summary.args;
        assert!(
            !shown[0].contains("SECRET")
                && shown[1] == "visible"
                && (number < 15 || shown[0] == *arg),
            "{shown:?}"
        );
    }
}

#[test]
fn the_whole_value_of_a_secret_flag_is_masked() {
    let config =
        parse(r#"{"s": {"command": "c", "args": ["--password", "correct horse battery"]}}"#)
            .unwrap();
    assert_eq!(config.servers[0].summary.args, ["--password", "***"]);
}

#[test]
fn a_url_is_shown_with_its_variables_and_without_its_keys() {
    for (given, shown) in [
        ("/u/${caller:user}/a%7Bb", "/u/${caller:user}/a%7Bb"),
        ("/${header:x-team}?k=SECRET", "/${header:x-team}?k=***"),
        (
            "/$%7Bcaller:user%7D?u=${caller:user}",
            "/$%7Bcaller:user%7D?u=${caller:user}",
        ),
        ("/mcp?SECRET", "/mcp?***"),
        ("/mcp?a=1&SECRET==", "/mcp?a=***&***"),
    ] {
        let config = parse(format!(r#"{{"s": {{"url": "http://h{given}"}}}}"#)).unwrap();
        assert_eq!(config.servers[0].summary.urls, [format!("http://h{shown}")]);
    }
}

#[test]
fn arguments_are_shown_so_that_they_would_be_read_as_they_were() {
    let args = ["$${HOME}", "a=$${caller:user}", "b=${caller:user}", "$5"];
    let config = parse(serde_json::json!({"s": {"command": "c", "args": args}}).to_string());
    assert_eq!(config.unwrap().servers[0].summary.args, args);
}
