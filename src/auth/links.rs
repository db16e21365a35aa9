//! The sign-ins that are under way through links to the proxy.
//!
//! Whoever opens a link signs in with their own account, and it may have been forwarded to them. So
//! their tokens are held back, and their browser is shown a code. The tokens take effect only when
//! the user that the link was made for gives that code.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use url::Url;

use super::clients::is_same_secret;
use super::login::{SignIn, SignInError, random_text};
use super::record::Record;
use super::tokens::{Holder, Tokens};
use crate::caller::{DEFAULT, Owner, UserData, Users};
use crate::fairness::SharedCache;
use crate::platform;
use crate::store::StoreError;

/// The paths of the pages, under `publicUrl`.
pub const LINK_PATH: &str = "oauth/sign-in/";
pub const CALLBACK_PATH: &str = "oauth/callback";

/// How long each stage of a sign-in may take.
pub const STAGE_TTL: Duration = Duration::from_secs(600);
const MAX_LINKS: usize = 10_000;
const MAX_WRONG_CODES: u8 = 5;

/// Crockford's alphabet, in which no two signs look alike.
const CODE_ALPHABET: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";

pub struct SignInLinks {
    links: Mutex<SharedCache<String, Arc<Link>>>,
    /// Each link's id ends in this, so that any replica can tell which one has the link.
    replica_id: String,
}

/// What a link is for.
pub struct LinkRequest {
    pub tokens: Arc<Tokens>,
    /// The server's name for people.
    pub server: String,
    pub public_url: Url,
    /// Where the browser is sent with the code, in place of the proxy's own page.
    pub return_to: Option<Url>,
}

pub struct Link {
    pub request: LinkRequest,
    id: String,
    progress: Mutex<Progress>,
}

struct Progress {
    stage: Stage,
    expires: Instant,
}

enum Stage {
    Unused,
    /// The browser has been sent to the provider, with this cookie.
    AtProvider {
        sign_in: Box<SignIn>,
        cookie: String,
    },
    AwaitingCode {
        record: Box<Record>,
        code: String,
        wrong_codes: u8,
    },
    Over,
}

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("this link has expired or has been used; ask for a new one")]
    Spent,
    #[error("this sign-in was begun in another browser, or cookies are blocked")]
    OtherBrowser,
    #[error(transparent)]
    SignIn(#[from] SignInError),
}

#[derive(Debug, thiserror::Error)]
pub enum ConfirmError {
    #[error("the code is wrong or has expired")]
    WrongCode,
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Where a browser goes, and what it must bring back.
pub struct Departure {
    pub provider_url: Url,
    pub cookie: String,
}

/// The id of a link, from itself or from the `state` that a browser comes back with.
pub fn link_id(id_or_state: &str) -> &str {
    id_or_state.split('.').next().unwrap_or_default()
}

impl SignInLinks {
    pub fn new(replica_id: String) -> Self {
        Self {
            links: Mutex::new(SharedCache::new(MAX_LINKS)),
            replica_id,
        }
    }

    /// Returns a link. A recent one that is unused is given again, so that failing calls don't pile
    /// links up.
    pub fn issue(&self, request: LinkRequest) -> Url {
        let owner = owner_of(&request.tokens);
        let mut links = self.links.lock();
        let is_reusable = |link: &&Arc<Link>| {
            let progress = link.progress.lock();
            matches!(progress.stage, Stage::Unused)
                && progress.expires > Instant::now() + STAGE_TTL / 2
                && link.is_for(&request.tokens)
                && link.request.return_to == request.return_to
                && link.request.public_url == request.public_url
        };
        if let Some(link) = links.values_of(&owner).rev().find(is_reusable) {
            return link.url();
        }
        let link = Arc::new(Link {
            request,
            id: random_text() + &self.replica_id,
            progress: Mutex::new(Progress::at(Stage::Unused)),
        });
        links.insert(&owner, link.id.clone(), link.clone(), 1);
        link.url()
    }

    /// Finds a link by its id, or by the `state` that a browser comes back with.
    pub fn find(&self, id_or_state: &str) -> Result<Arc<Link>, LinkError> {
        let link = self
            .links
            .lock()
            .get(&link_id(id_or_state).to_owned())
            .cloned();
        link.filter(|link| link.is_live()).ok_or(LinkError::Spent)
    }

    /// Has `tokens` adopt those of their holder's sign-in that has this code.
    pub async fn confirm(&self, tokens: &Tokens, code: &str) -> Result<(), ConfirmError> {
        let record = {
            let links = self.links.lock();
            let mut own = links
                .values_of(&owner_of(tokens))
                .filter(|link| link.is_for(tokens) && link.is_live());
            own.find_map(|link| link.release(code))
        };
        Ok(tokens.adopt(record.ok_or(ConfirmError::WrongCode)?).await?)
    }
}

impl UserData for SignInLinks {
    fn forget(&self, users: &Users) {
        for link in self.links.lock().forget(users) {
            link.progress.lock().stage = Stage::Over;
        }
    }

    fn sweep(&self) {
        // A link that is being redeemed is over for the moment, and is held by its request.
        self.links
            .lock()
            .retain(|link| link.is_live() || Arc::strong_count(link) > 1);
    }
}

impl Link {
    fn url(&self) -> Url {
        self.page(&format!("{LINK_PATH}{}", self.id))
    }

    fn page(&self, path: &str) -> Url {
        let mut url = self.request.public_url.clone();
        url.set_path(&format!("{}{path}", url.path()));
        url
    }

    pub fn redirect_uri(&self) -> Url {
        self.page(CALLBACK_PATH)
    }

    /// `None` for the sign-in that all callers share.
    pub fn user(&self) -> Option<&Owner> {
        match &self.request.tokens.holder {
            Holder::User(owner) => Some(owner),
            Holder::Everyone | Holder::Bearer(_) => None,
        }
    }

    /// Tells this sign-in's cookie from those of others in the same browser.
    pub fn short_id(&self) -> &str {
        &self.id[..8]
    }

    fn is_live(&self) -> bool {
        let progress = self.progress.lock();
        Instant::now() < progress.expires && !matches!(progress.stage, Stage::Over)
    }

    fn is_for(&self, tokens: &Tokens) -> bool {
        let own = &self.request.tokens;
        own.client.server == tokens.client.server
            && own.settings_digest() == tokens.settings_digest()
    }

    async fn begin(&self) -> Result<SignIn, LinkError> {
        if !matches!(self.progress.lock().stage, Stage::Unused) {
            return Err(LinkError::Spent);
        }
        Ok(SignIn::begin(self.request.tokens.clone(), self.redirect_uri().into()).await?)
    }

    /// The provider's address and the scopes that will be asked of it. This doesn't use the link up.
    pub async fn preview(&self) -> Result<(Url, Option<String>), LinkError> {
        let sign_in = self.begin().await?;
        Ok((sign_in.url()?, sign_in.scope))
    }

    /// Uses the link up.
    pub async fn open(&self) -> Result<Departure, LinkError> {
        let mut sign_in = self.begin().await?;
        sign_in.state = format!("{}.{}", self.id, sign_in.state);
        let departure = Departure {
            provider_url: sign_in.url()?,
            cookie: random_text(),
        };
        let mut progress = self.progress.lock();
        if !matches!(progress.stage, Stage::Unused) {
            return Err(LinkError::Spent);
        }
        *progress = Progress::at(Stage::AtProvider {
            sign_in: Box::new(sign_in),
            cookie: departure.cookie.clone(),
        });
        Ok(departure)
    }

    /// Takes the browser back from the provider, and returns the code to show. `query` is that of
    /// the callback, and `state` a part of it.
    pub async fn redeem(
        &self,
        query: &str,
        state: &str,
        given_cookie: &str,
    ) -> Result<String, LinkError> {
        let sign_in = {
            let stage = &mut self.progress.lock().stage;
            match std::mem::replace(stage, Stage::Over) {
                Stage::AtProvider { sign_in, cookie }
                    if is_same_secret(state, &sign_in.state)
                        && is_same_secret(given_cookie, &cookie) =>
                {
                    sign_in
                }
                other => {
                    let is_under_way = matches!(other, Stage::AtProvider { .. });
                    *stage = other;
                    return Err(if is_under_way {
                        LinkError::OtherBrowser
                    } else {
                        LinkError::Spent
                    });
                }
            }
        };
        let record = Box::new(sign_in.redeem(query).await?);
        let code = new_code();
        *self.progress.lock() = Progress::at(Stage::AwaitingCode {
            record,
            code: code.clone(),
            wrong_codes: 0,
        });
        Ok(code)
    }

    /// Gives up the tokens for the right code, and drops them after a few wrong ones.
    fn release(&self, given: &str) -> Option<Record> {
        let stage = &mut self.progress.lock().stage;
        let Stage::AwaitingCode {
            record,
            code,
            wrong_codes,
        } = stage
        else {
            return None;
        };
        let is_right = is_same_secret(&normalize(given), &normalize(code));
        let record = is_right.then(|| std::mem::take(&mut **record));
        *wrong_codes += 1;
        if is_right || *wrong_codes >= MAX_WRONG_CODES {
            *stage = Stage::Over;
        }
        record
    }
}

impl Progress {
    fn at(stage: Stage) -> Self {
        Self {
            stage,
            expires: Instant::now() + STAGE_TTL,
        }
    }
}

/// Shared sign-ins count against the user with no name, who has none of their own.
fn owner_of(tokens: &Tokens) -> Owner {
    match &tokens.holder {
        Holder::User(owner) => owner.clone(),
        Holder::Everyone | Holder::Bearer(_) => Owner {
            tenant: None,
            user: DEFAULT.into(),
        },
    }
}

/// Forty random bits, such as `7KQ2-M9XD`.
fn new_code() -> String {
    let sign = |byte: u8| char::from(CODE_ALPHABET[usize::from(byte) % CODE_ALPHABET.len()]);
    let mut code: String = platform::random::<8>().into_iter().map(sign).collect();
    code.insert(4, '-');
    code
}

/// A code as it is compared, however it was typed.
fn normalize(code: &str) -> String {
    let signs: String = code.chars().filter(char::is_ascii_alphanumeric).collect();
    signs
        .to_uppercase()
        .replace('O', "0")
        .replace(['I', 'L'], "1")
}
