//! Authentication in both directions: the credentials that clients present to the proxy, and the
//! OAuth tokens that the proxy presents to servers.

mod challenge;
mod clients;
mod credential;
mod discovery;
mod endpoint;
mod jwt;
pub mod links;
mod login;
mod oauth_client;
mod record;
mod redirect;
mod secrets;
mod tokens;
mod user_tokens;

pub use challenge::read as read_challenge;
pub use clients::{Authenticator, bearer_token, is_same_secret};
pub use credential::{Credential, Unauthorized};
pub use login::{SignIn, SignInError};
pub use redirect::listen_for_redirect;
pub use secrets::{SecretChange, UserSecrets};
pub use tokens::Tokens;
pub use user_tokens::UserTokens;
