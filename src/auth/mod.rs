//! Authentication in both directions: the credentials that clients present to the proxy, and the
//! OAuth tokens that the proxy presents to servers.

mod clients;
mod jwt;
mod login;
mod record;
mod tokens;

pub use clients::{Authenticator, Credential, Unauthorized, bearer_token, is_same_secret};
pub use login::{SignIn, SignInError};
pub use tokens::Tokens;
