//! Authentication in both directions: the credentials that clients present to the proxy, and the
//! OAuth tokens that the proxy presents to servers.

mod clients;
mod credential;
mod jwt;
mod login;
mod record;
mod tokens;

pub use clients::{Authenticator, bearer_token, is_same_secret};
pub use credential::{Credential, Unauthorized};
pub use login::{SignIn, SignInError};
pub use tokens::Tokens;
