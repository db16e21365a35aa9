//! The `login` command signs in to a server with OAuth and stores the tokens. The `logout` command
//! removes them.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::terminal::{print_stderr, print_stdout, sanitize};
use super::{Exit, browser};
use crate::app::Setup;
use crate::auth::{SignIn, SignInError, Tokens, listen_for_redirect};
use crate::config::{Grant, OAuth};
use crate::http::client::HttpClient;
use crate::http::server::{self, Handler, Request, Response};

/// How long the user has to sign in with the browser.
const BROWSER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the redirect listener has to finish its response to the browser.
const LISTENER_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn sign_in(name: String, setup: Setup) -> Result<(), Exit> {
    let server = super::find_server(&setup, &name).await?;
    let remote = server
        .connection()
        .and_then(|connection| connection.remote());
    let tokens = remote.and_then(|remote| {
        let http_client = Arc::<HttpClient>::default().for_server(remote);
        Tokens::new(&server, setup.store.tokens.clone(), http_client)
    });
    let tokens = tokens.ok_or_else(|| {
        Exit::Misuse(format!(
            "The server {name:?} needs a `url` and `oauth: true` for a sign-in."
        ))
    })?;
    let oauth = tokens.settings();
    if oauth.per_user {
        return Err(Exit::Misuse(format!(
            "Each user has tokens of their own for {name:?}, which they get through the running proxy."
        )));
    }
    let signed_in = if oauth.grant == Grant::AuthorizationCode {
        sign_in_with_browser(tokens.clone(), oauth)
            .await
            .map_err(|error| error.to_string())
    } else {
        match tokens.renew(None).await {
            Ok(_) => Ok(()),
            Err(failure) => Err(failure.cause),
        }
    };
    if let Err(cause) = signed_in {
        let cause = sanitize(&server.secrets.redact(&cause));
        return Err(Exit::Failed(format!("Can't sign in to {name}: {cause}")));
    }
    print_stdout(format!("Signed in to {name}."));
    Ok(())
}

pub async fn sign_out(name: String, setup: Setup) -> Result<(), Exit> {
    // Without the lock, a renewal that is under way could put the tokens back.
    let _renewal_lock = setup.store.tokens.lock(&name).await;
    let had_tokens = setup
        .store
        .tokens
        .remove(&name)
        .await
        .map_err(|error| Exit::Failed(error.to_string()))?;
    if had_tokens {
        print_stdout(format!("Signed out of {name}."));
    } else {
        super::find_server(&setup, &name).await?;
        print_stdout(format!("There was no sign-in to {name}."));
    }
    Ok(())
}

/// Opens the sign-in page in a browser, and waits on a loopback port for the redirect back.
async fn sign_in_with_browser(tokens: Arc<Tokens>, oauth: &OAuth) -> Result<(), SignInError> {
    let (listener, redirect_uri) = listen_for_redirect(oauth).await?;
    let sign_in = SignIn::begin(tokens.clone(), redirect_uri).await?;
    let url = sign_in.url()?;
    print_stderr(format!(
        "To sign in, open this address if no browser opens by itself:\n\n  {url}\n"
    ));
    browser::open(url.as_str());

    let (callback_sender, mut callback_receiver) = mpsc::channel(1);
    let stop = CancellationToken::new();
    let handler = RedirectHandler {
        state: sign_in.state.clone(),
        callback_sender,
    };
    let listener_task = tokio::spawn(server::serve(listener, Arc::new(handler), stop.clone()));
    let received = tokio::time::timeout(BROWSER_TIMEOUT, callback_receiver.recv()).await;
    let Ok(Some(callback)) = received else {
        return Err(SignInError::NoRedirect);
    };
    stop.cancel();
    let (record, _) = tokio::join!(
        sign_in.redeem(&callback),
        tokio::time::timeout(LISTENER_SHUTDOWN_TIMEOUT, listener_task)
    );
    Ok(tokens.adopt(record?).await?)
}

/// Waits for the redirect that belongs to this sign-in, and ignores every other request.
struct RedirectHandler {
    state: String,
    /// Takes the redirect's query string.
    callback_sender: mpsc::Sender<String>,
}

impl Handler for RedirectHandler {
    type Permit = ();

    fn admit(&self) -> Option<()> {
        Some(())
    }

    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let query = request.uri().query().unwrap_or_default();
        let mut pairs = url::form_urlencoded::parse(query.as_bytes());
        if !pairs.any(|(key, value)| key == "state" && value == self.state) {
            return server::text(
                StatusCode::NOT_FOUND,
                "This is not the sign-in that mcp-sidecar is waiting for.\n",
            );
        }
        let _ = self.callback_sender.try_send(query.into());
        server::text(
            StatusCode::OK,
            "You can close this tab and go back to the terminal.\n",
        )
    }
}
