//! Asks an OpenAI-compatible endpoint for embeddings.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use serde::Deserialize;
use serde_json::json;

use crate::catalog::served::vectors::Vector;
use crate::config::Embeddings;
use crate::http::client::{FetchError, FetchLimits, HttpClient};
use crate::wire::{Json, headers};

const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// The text has nothing of the URL or of the answer, either of which may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error("it answered {0}")]
    Status(StatusCode),
    #[error("its answer does not have one embedding for each input")]
    Malformed,
}

#[derive(Deserialize)]
struct Answer {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

/// Returns one vector for each text, in their order.
pub async fn embed(
    http_client: &HttpClient,
    config: &Embeddings,
    texts: &[&str],
    timeout: Duration,
) -> Result<Vec<Vector>, EndpointError> {
    let mut headers = config.headers.clone();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(headers::JSON));
    let body = Json::of(&json!({"model": config.model, "input": texts})).into_bytes();
    let limits = FetchLimits {
        timeout,
        max_bytes: MAX_RESPONSE_BYTES,
    };
    let response = http_client
        .fetch(&config.url, headers, Some(body), limits)
        .await?;
    if !response.status.is_success() {
        return Err(EndpointError::Status(response.status));
    }
    let Answer { mut data } =
        serde_json::from_slice(&response.body).or(Err(EndpointError::Malformed))?;
    if data.len() != texts.len() || data.iter().any(|item| item.embedding.is_empty()) {
        return Err(EndpointError::Malformed);
    }
    data.sort_by_key(|item| item.index);
    Ok(data
        .iter()
        .map(|item| Vector::new(&item.embedding))
        .collect())
}
