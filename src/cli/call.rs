//! The `call` command calls one tool through the relay, as a client would, and prints the result.

use std::borrow::Cow;
use std::io::{BufRead, IsTerminal, Write};
use std::sync::Arc;

use super::terminal::{self, print_stderr, print_stdout, sanitize, show_progress};
use super::{Exit, Options, background, elicitation};
use crate::app::Setup;
use crate::background::protocol::{ControlReply, ControlRequest};
use crate::catalog::{Catalog, OwnTool, could_own, prefix};
use crate::relay::{Relay, TransportInfo};
use crate::wire::{
    Framing, Json, ListKind, Message, Method, Object, Reply, Request, Revision, meta,
};

const CALL_ID: Json = Json::literal("1");

#[derive(clap::Args)]
pub struct Args {
    /// The tool's listed name, as `tools` shows it
    name: String,
    /// Its arguments as a JSON object, or - to read them from stdin
    #[arg(value_name = "JSON")]
    arguments: Option<String>,
    /// Call it as this profile
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Print the whole result as JSON
    #[arg(long)]
    json: bool,
    /// Call through the background proxy, on the session of a window in this folder if there is one
    #[arg(long)]
    pub running: bool,
}

pub async fn run(args: Args, setup: Setup) -> Result<(), Exit> {
    let profile = super::find_profile(&setup, args.profile.as_deref())?;
    let arguments = read_arguments(args.arguments.as_deref())?;
    let settings = &setup.config.settings.profiles[&profile];
    let params = call_params(&args.name, arguments, settings.search);

    // Only the servers that the tool could need are started.
    let mut servers = setup.servers().await;
    match OwnTool::named(settings, &args.name) {
        Some(_) => servers.retain(|server| settings.includes(&server.name)),
        None => servers.retain(|server| could_own(&prefix(server), &args.name)),
    }
    super::with_servers(&setup, &servers, Some(Arc::default()), async |proxy| {
        let snapshot = proxy.catalog.snapshot();
        let progress = || super::tools::install_progress(&snapshot).unwrap_or_default();
        let calling = call(&proxy.relay, profile.clone(), params);
        let reply = super::terminal::with_progress(calling, progress).await;
        let similar_name = similar_tool_name(&proxy.catalog, &profile, &args.name).await;
        report(reply, &args, similar_name)
    })
    .await
}

pub async fn run_on_running(args: Args, options: &Options) -> Result<(), Exit> {
    let arguments = read_arguments(args.arguments.as_deref())?;
    let request = ControlRequest::Attach(background::command_attachment(args.profile.clone())?);
    let (mut proxy, ControlReply::Attached { searches }) = options.ask_running(&request)? else {
        return Err(background::unexpected_reply());
    };
    let mut send = |message: Message| proxy.writer.write_all(&message.encode(Framing::Line));
    send(Message::Request(Request {
        id: Json::of(&0),
        method: Method::Initialize,
        params: initialize_params(),
    }))?;
    send(Message::Request(call_request(call_params(
        &args.name, arguments, searches,
    ))))?;
    show_progress("Calling…");
    for line in proxy.reader.split(b'\n') {
        match Message::parse(line?.into()) {
            Ok(Message::Response { id, reply }) if id == CALL_ID => {
                return report(reply, &args, None);
            }
            Ok(message) => attend_to(message)
                .await
                .map(|(id, reply)| send(Message::Response { id, reply }))
                .transpose()?,
            Err(_) => None,
        };
    }
    Err(Exit::Failed(
        "The background proxy has ended. The call may have run.".into(),
    ))
}

fn call_params(name: &str, arguments: Json, searches: bool) -> Object {
    let mut params = Object::default()
        .with("name", name)
        .with("arguments", arguments);
    if searches && !OwnTool::is_name(name) {
        params = OwnTool::wrap_call(params);
    }
    let request_meta = params.object_or_insert(meta::META);
    request_meta.set(meta::PROGRESS_TOKEN, "call");
    request_meta.set(meta::WAIT, Json::TRUE);
    params
}

fn call_request(params: Object) -> Request {
    Request {
        id: CALL_ID,
        method: Method::CallTool,
        params,
    }
}

/// The command acts as a legacy client, because such a client receives server requests as plain
/// requests, whatever the server's era.
fn initialize_params() -> Object {
    let capabilities = match terminal::is_interactive() {
        true => r#"{"elicitation":{"form":{},"url":{}}}"#,
        false => "{}",
    };
    Object::default()
        .with("protocolVersion", Revision::LAST_LEGACY.as_str())
        .with("capabilities", Json::literal(capabilities))
}

/// Prints the reply. `similar_name` is suggested if the call was refused.
fn report(reply: Reply, args: &Args, similar_name: Option<String>) -> Result<(), Exit> {
    show_progress("");
    if args.json {
        print_stdout(reply.payload().to_json().text());
    }
    let result = reply.into_result().map_err(|error| {
        let hint = similar_name.map(|name| format!("\nDid you mean {name}?"));
        Exit::Failed(sanitize(&error.to_string()) + &hint.unwrap_or_default())
    })?;
    if !args.json {
        print_result(&result);
    }
    match result.get("isError") == Some(Json::TRUE) {
        true => Err(Exit::Failed(String::new())),
        false => Ok(()),
    }
}

/// Parses the tool's arguments, which are read from stdin if `given` is `-`.
fn read_arguments(given: Option<&str>) -> Result<Json, Exit> {
    let text = match given {
        Some("-") => std::io::read_to_string(std::io::stdin())?,
        given => given.unwrap_or("{}").into(),
    };
    let arguments = Json::parse(text)
        .map_err(|error| Exit::Misuse(format!("The arguments are not valid JSON: {error}")))?;
    if !arguments.is_object() {
        return Err(Exit::Misuse(
            r#"The arguments must be a JSON object, such as '{"text": "hello"}'."#.into(),
        ));
    }
    Ok(arguments)
}

/// The listed tool name that the user may have meant by `given`, unless `given` is itself listed.
async fn similar_tool_name(catalog: &Catalog, profile: &str, given: &str) -> Option<String> {
    let view = catalog.snapshot_of_profile(profile)?.shared_view().await;
    let names = Vec::from_iter(view.routes(ListKind::Tools).map(|it| &*it.item.name));
    let closest = crate::config::closest(given, &names)?;
    (closest != given).then(|| closest.to_owned())
}

/// Makes the call and follows it to its reply.
async fn call(relay: &Arc<Relay>, profile: Arc<str>, params: Object) -> Reply {
    let client = relay.clients.sole();
    if let Err(refusal) = client.initialize(&initialize_params(), false) {
        return refusal.into();
    }
    let transport = TransportInfo::local(profile, client.clone());
    let caller = match relay.identifier.identify(transport, &params) {
        Ok(caller) => caller,
        Err(refusal) => return refusal.into(),
    };
    let mut response = relay.serve(caller, call_request(params));
    // Detaching keeps the call's timeouts running while the user types an answer.
    response.detach();
    show_progress("Calling…");
    while let Some(message) = response.next().await {
        if let Message::Response { reply, .. } = message {
            return reply;
        }
        if let Some((id, answer)) = attend_to(message).await {
            client.answer(&id, answer);
        }
    }
    Reply::empty()
}

/// Shows what comes before the reply. For a server request, returns its id and the user's answer.
async fn attend_to(message: Message) -> Option<(Json, Reply)> {
    match message {
        Message::Request(request) => {
            show_progress("");
            return Some((
                request.id,
                Reply::Result(elicitation::ask(&request.params).await),
            ));
        }
        Message::Notification {
            method: Method::Progress,
            params,
        } => show_progress_notification(&params),
        Message::Notification {
            method: Method::Log,
            params,
        } => print_log_notification(&params),
        Message::Notification { .. } | Message::Response { .. } => {}
    }
    None
}

fn show_progress_notification(params: &Object) {
    let number = |key| params.get(key).map(|number| number.text().to_owned());
    let numbers = [number("progress"), number("total")];
    let count = numbers
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" of ");
    let message = params.str("message").unwrap_or_default();
    show_progress(&format!("{count} {message}"));
}

fn print_log_notification(params: &Object) {
    let data = params.get("data").unwrap_or(Json::NULL);
    show_progress("");
    print_stderr(sanitize(&data.as_str().unwrap_or(data.text().into())));
}

/// Prints a result's content blocks, or its structured content if it has no blocks.
fn print_result(result: &Object) {
    let blocks = result
        .get("content")
        .and_then(|content| content.elements())
        .unwrap_or_default();
    if blocks.is_empty()
        && let Some(content) = result.get("structuredContent")
    {
        print_stdout(content.text());
    }
    for block in blocks.iter().filter_map(Json::object) {
        let text = block_text(&block);
        if std::io::stdout().is_terminal() {
            print_stdout(sanitize(&text));
        } else {
            // Piped text is the tool's result, and stays exactly as it came.
            print_stdout(text);
        }
    }
}

/// The text of a content block or of its embedded resource. A block without text is described in
/// brackets by its type, MIME type and URI.
fn block_text(block: &Object) -> String {
    let content = block.object("resource").unwrap_or(Cow::Borrowed(block));
    if let Some(text) = content.str("text") {
        return String::from(text);
    }
    let details = [
        block.str("type"),
        content.str("mimeType"),
        content.str("uri"),
    ];
    let details: Vec<_> = details.into_iter().flatten().collect();
    format!("[{}]", details.join(" "))
}
