//! `call`

use std::io::IsTerminal;
use std::sync::Arc;

use super::terminal::{self, harmless, say, show_progress, tell};
use super::{Exit, questions};
use crate::app::Setup;
use crate::catalog::could_own;
use crate::relay::{Relay, TransportInfo};
use crate::wire::{Json, ListKind, Message, Method, Object, Reply, Request, Revision, meta};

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
}

pub async fn run(args: Args, setup: Setup) -> Result<(), Exit> {
    let profile = super::find_profile(&setup, args.profile.as_deref())?;
    let text = match args.arguments.as_deref() {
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
    let mut params = Object::default()
        .with("name", args.name.as_str())
        .with("arguments", arguments);
    if setup.config.settings.profiles[&profile].search {
        params = Object::default()
            .with("name", crate::catalog::CALL_TOOL)
            .with("arguments", params);
    }
    params
        .object_or_insert(meta::META)
        .set(meta::PROGRESS_TOKEN, "call");

    // Only the servers that could have the tool are started.
    let mut servers = setup.servers().await;
    servers.retain(|server| could_own(server, &args.name));
    super::with_servers(&setup, &servers, async |relay| {
        let reply = call(relay, profile.clone(), params).await;
        show_progress("");
        if args.json {
            say(reply.payload().to_json().text());
        }
        let result = reply.into_result().map_err(|error| {
            let view = relay.catalog.snapshot().view(&profile);
            let names: Vec<&str> = view
                .routes(ListKind::Tools)
                .iter()
                .map(|route| route.item.name.as_str())
                .collect();
            let hint = crate::config::closest(&args.name, &names).filter(|name| *name != args.name);
            Exit::Failed(
                harmless(&error)
                    + &hint
                        .map(|name| format!("\nDid you mean {name}?"))
                        .unwrap_or_default(),
            )
        })?;
        if !args.json {
            print(&result);
        }
        if result.get("isError") == Some(Json::TRUE) {
            Err(Exit::Failed(String::new()))
        } else {
            Ok(())
        }
    })
    .await
}

/// Acts as a legacy client, to which any server's questions come as plain requests.
async fn call(relay: &Arc<Relay>, profile: Arc<str>, params: Object) -> Reply {
    let client = relay.clients.sole();
    let capabilities = if terminal::is_interactive() {
        r#"{"elicitation":{"form":{},"url":{}}}"#
    } else {
        "{}"
    };
    let greeting = Object::default()
        .with("protocolVersion", Revision::LAST_LEGACY.as_str())
        .with("capabilities", Json::literal(capabilities));
    let transport = TransportInfo {
        credential: Default::default(),
        profile,
        headers: Default::default(),
        client: Some(client.clone()),
    };
    let mut response = match client
        .initialize(&greeting)
        .and_then(|()| relay.identify(transport, &params))
    {
        Ok(caller) => relay.serve(
            caller,
            Request {
                id: Json::of(&1),
                method: Method::CallTool,
                params,
            },
        ),
        Err(refusal) => return refusal,
    };
    // Its timeouts must go on running while a person is typing.
    response.detach();
    show_progress("Calling…");
    while let Some(message) = response.next().await {
        match message {
            Message::Response { reply, .. } => return reply,
            Message::Request(question) => {
                show_progress("");
                client.answer(
                    &question.id,
                    Reply::Result(questions::ask(&question.params).await),
                );
            }
            Message::Notification {
                method: Method::Progress,
                params,
            } => {
                let number = |key| params.get(key).map(|number| number.text().to_owned());
                let count = [number("progress"), number("total")]
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join(" of ");
                show_progress(&format!(
                    "{count} {}",
                    params.str("message").unwrap_or_default()
                ));
            }
            Message::Notification {
                method: Method::Log,
                params,
            } => {
                let data = params.get("data").unwrap_or(Json::NULL);
                show_progress("");
                tell(harmless(&data.as_str().unwrap_or(data.text().into())));
            }
            Message::Notification { .. } => {}
        }
    }
    Reply::empty()
}

fn print(result: &Object) {
    let blocks = result
        .get("content")
        .and_then(|content| content.elements())
        .unwrap_or_default();
    if blocks.is_empty()
        && let Some(content) = result.get("structuredContent")
    {
        say(content.text());
    }
    for block in blocks.iter().filter_map(Json::object) {
        let inner = block
            .object("resource")
            .unwrap_or(std::borrow::Cow::Borrowed(&block));
        let text = inner.str("text").map(String::from).unwrap_or_else(|| {
            let facts = [block.str("type"), inner.str("mimeType"), inner.str("uri")];
            format!(
                "[{}]",
                facts.into_iter().flatten().collect::<Vec<_>>().join(" ")
            )
        });
        // Piped text is the tool's result, and stays exactly as it came.
        say(if std::io::stdout().is_terminal() {
            harmless(&text)
        } else {
            text
        });
    }
}
