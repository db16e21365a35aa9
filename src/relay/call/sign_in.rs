//! A step of a call: have its user sign in to a server with `oauth.perUser`.
//!
//! Until she has, the server's only tool is the proxy's own `sign_in`, and every call gives her a
//! link. A client that can put a link and a form to its user does all of it within one call.

use rmcp::model::{ElicitRequestParams, ElicitationSchema};

use super::resolve::Resolution;
use super::tool_call::ToolCall;
use crate::auth::links::{ConfirmError, STAGE_TTL};
use crate::catalog::{Account, RouteError, Server};
use crate::relay::context::RequestContext;
use crate::relay::forward::with_sign_in_link;
use crate::wire::{Failure, Object, Reply, era};

/// The server that a call is to sign in to, or can't reach without a sign-in.
pub fn server_to_sign_in_to(resolution: &Resolution) -> Option<&Server> {
    match resolution {
        Ok((route, _)) if route.item.is_sign_in => Some(&route.server),
        Err(RouteError::Unlisted(server, failure)) if failure.wants_sign_in => Some(server),
        _ => None,
    }
}

/// Returns once the user has signed in. The failure tells her how to. `tool_call` is set if the
/// call is to `sign_in` itself.
pub async fn sign_in(
    request: &RequestContext,
    server: &Server,
    tool_call: Option<&ToolCall>,
) -> Result<(), Failure> {
    let entry = request.snapshot.entry(server.name());
    let entry = entry.ok_or_else(Failure::disabled)?;
    let not_signed_in =
        |cause: &str| with_sign_in_link(request, entry, Failure::sign_in_wanted(cause));
    let account = request.relay.catalog.account(entry, Some(request.owner()));
    let account = account.map_err(|error| Failure::unavailable(error.to_string()))?;

    let arguments = tool_call.and_then(|call| call.params.object("arguments"));
    let given = arguments.and_then(|arguments| arguments.decode::<String>("code"));
    let code = match given.filter(|code| !code.trim().is_empty()) {
        Some(code) => Some(code),
        None => tokio::time::timeout(STAGE_TTL, ask_user(request, server, &account))
            .await
            .ok()
            .flatten(),
    };
    let code = code.ok_or_else(|| not_signed_in("this user has not signed in"))?;
    account.confirm(&code).await.map_err(|error| match error {
        ConfirmError::WrongCode => not_signed_in(&error.to_string()),
        ConfirmError::Store(_) => {
            Failure::unavailable("the sign-in can't be kept, as the state store is unavailable")
        }
    })
}

/// The result of `sign_in`.
pub fn success(server: &Server) -> Reply {
    let text = format!(
        "The user is signed in to {}, and its tools can now be listed and called.",
        server.config.display_name
    );
    Reply::Result(era::text_result(&text))
}

/// Has the client open the link, and then ask for the code. `None` if it can't or won't.
async fn ask_user(
    request: &RequestContext,
    server: &Server,
    account: &Account<'_>,
) -> Option<String> {
    let server = &server.config.display_name;
    let link = ElicitRequestParams::UrlElicitationParams {
        meta: None,
        message: format!("Sign in to {server}. You will be shown a code to enter here."),
        url: account.link(None).ok()?.as_str().into(),
        elicitation_id: fastrand::u64(..).to_string(),
    };
    elicit(request, &link).await?;
    let form = ElicitRequestParams::FormElicitationParams {
        meta: None,
        message: format!("Enter the code that you were shown after signing in to {server}."),
        requested_schema: ElicitationSchema::builder()
            .required_string_with("code", |field| field.title("Code"))
            .build_unchecked(),
    };
    elicit(request, &form)
        .await?
        .object("content")?
        .decode("code")
}

/// Returns the client's answer if its user has accepted.
async fn elicit(request: &RequestContext, params: &ElicitRequestParams) -> Option<Object> {
    let answer = request.elicit(params).await?;
    (answer.str("action")? == "accept").then_some(answer)
}
