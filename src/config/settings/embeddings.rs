//! The `sidecar.embeddings` section.

use std::time::Duration;

use http::HeaderMap;
use url::Url;

use crate::config::read::reader::{Keys, Section};
use crate::config::read::values::Timeout;

/// An OpenAI-compatible endpoint, with which search goes by meaning as well as by words.
pub struct Embeddings {
    pub url: Url,
    pub model: String,
    pub headers: HeaderMap,
    pub timeout: Duration,
}

impl Section for Option<Embeddings> {
    fn read(keys: &mut Keys) -> Self {
        let url = keys.require("url", "The endpoint, or its base that ends in /v1.");
        let model = keys.require("model", "The model's name at that endpoint.");
        let headers = keys.get("headers", "Headers sent with each request to it.");
        let timeout = keys.get::<Timeout>(
            "timeout",
            "How long a search waits for vectors before it goes by words. Default: 10s.",
        );
        Some(Embeddings {
            url: completed(url?),
            model: model?,
            headers: headers.unwrap_or_default(),
            timeout: timeout.map_or(Duration::from_secs(10), |timeout| timeout.0),
        })
    }
}

/// Providers document a base URL, to which their SDKs add the rest.
fn completed(mut url: Url) -> Url {
    match url.path().trim_end_matches('/') {
        "" => url.set_path("/v1/embeddings"),
        base if base.ends_with("/v1") => url.set_path(&format!("{base}/embeddings")),
        _ => {}
    }
    url
}
