//! Credentials: those that clients show the proxy, and the OAuth tokens that it shows servers.

mod clients;
mod jwt;
mod login;
mod tokens;

pub use clients::{Authenticator, Credential, Unauthorized, bearer_token, is_same_secret};
pub use login::SignIn;
pub use tokens::Tokens;
