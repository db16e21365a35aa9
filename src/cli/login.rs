//! `login` and `logout`

use std::net::Ipv4Addr;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::Exit;
use super::terminal::{harmless, say, tell};
use crate::app::Setup;
use crate::auth::{SignIn, Tokens};
use crate::http::server::{self, Handler, Request, Response};
use crate::platform;
use crate::store::RecordKind;

const TIMEOUT: Duration = Duration::from_secs(600);

pub async fn sign_in(name: String, setup: Setup) -> Result<(), Exit> {
    let server = super::find_server(&setup, &name).await?;
    let remote = server
        .connection()
        .and_then(|connection| connection.remote());
    let tokens =
        remote.and_then(|remote| Tokens::new(&name, remote, setup.store.clone(), Arc::default()));
    let tokens = tokens.ok_or_else(|| {
        Exit::Misuse(format!(
            "The server {name:?} needs a `url` and `oauth: true` for a sign-in."
        ))
    })?;
    let signed_in = if tokens.needs_a_browser() {
        through_browser(tokens).await
    } else {
        tokens
            .renew(None)
            .await
            .map(drop)
            .map_err(|failure| failure.cause)
    };
    signed_in.map_err(|cause| {
        Exit::Failed(format!(
            "Can't sign in to {name}: {}",
            harmless(&server.secrets.redact(&cause))
        ))
    })?;
    say(format!("Signed in to {name}."));
    Ok(())
}

pub async fn sign_out(name: String, setup: Setup) -> Result<(), Exit> {
    // A renewal under way would otherwise put the tokens back.
    let _no_renewal = setup.store.lock(&name).await;
    if setup
        .store
        .remove(RecordKind::Tokens, &name)
        .await
        .map_err(|error| Exit::Failed(error.to_string()))?
    {
        say(format!("Signed out of {name}."))
    } else {
        super::find_server(&setup, &name)
            .await
            .map(|_| say(format!("There was no sign-in to {name}.")))?
    }
    Ok(())
}

async fn through_browser(tokens: Arc<Tokens>) -> Result<(), String> {
    let no_port = |error| format!("can't listen for the redirect: {error}");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, tokens.redirect_port()))
        .await
        .map_err(no_port)?;
    let redirect = format!(
        "http://{}/callback",
        listener.local_addr().map_err(no_port)?
    );
    let sign_in = SignIn::begin(tokens, &redirect).await?;
    tell(format!(
        "To sign in, open this address if no browser opens by itself:\n\n  {}\n",
        sign_in.url
    ));
    open_browser(&sign_in.url);

    let ((arrivals, mut arrived), stop) = (mpsc::channel(1), CancellationToken::new());
    let catcher = Catcher {
        redirect,
        state: state_of(&sign_in.url),
        arrivals,
    };
    let catching = tokio::spawn(server::serve(listener, Arc::new(catcher), stop.clone()));
    let callback = tokio::time::timeout(TIMEOUT, arrived.recv())
        .await
        .ok()
        .flatten()
        .ok_or("the browser did not come back")?;
    stop.cancel();
    tokio::join!(
        sign_in.finish(&callback),
        tokio::time::timeout(Duration::from_secs(2), catching)
    )
    .0
}

/// The URL is one argument and never passes through a shell. `%s` in `$BROWSER` stands for it.
fn open_browser(url: &Url) {
    let command = std::env::var("BROWSER")
        .ok()
        .filter(|it| !it.is_empty())
        .unwrap_or(platform::OPENER.into());
    let mut words = if std::path::Path::new(&command).is_file() {
        vec![command]
    } else {
        shell_words::split(&command).unwrap_or_default()
    };
    if !words.iter().any(|word| word.contains("%s")) {
        words.push("%s".into());
    }
    if let [program, arguments @ ..] = &words[..] {
        let arguments = arguments
            .iter()
            .map(|word| word.replace("%s", url.as_str()));
        let _ = tokio::process::Command::new(program)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
    }
}

fn state_of(url: &Url) -> Option<String> {
    url.query_pairs()
        .find(|(key, _)| key == "state")
        .map(|(_, value)| value.into_owned())
}

/// Waits for the redirect that belongs to this sign-in, and ignores every other request.
struct Catcher {
    redirect: String,
    state: Option<String>,
    arrivals: mpsc::Sender<Url>,
}

impl Handler for Catcher {
    type Permit = ();

    fn admit(&self) -> Option<()> {
        Some(())
    }

    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let callback = Url::parse(&format!(
            "{}?{}",
            self.redirect,
            request.uri().query().unwrap_or_default()
        ))
        .ok();
        match callback
            .filter(|url| state_of(url) == self.state)
            .map(|url| self.arrivals.try_send(url))
        {
            Some(_) => server::text(
                StatusCode::OK,
                "You can close this tab and go back to the terminal.\n",
            ),
            None => server::text(
                StatusCode::NOT_FOUND,
                "This is not the sign-in that mcp-sidecar is waiting for.\n",
            ),
        }
    }
}
