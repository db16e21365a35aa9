//! Gets the vectors that a search needs: the query's each time, and each tool's once.
//!
//! A server has one record in the store, with its tools' vectors by a hash of their text. So a
//! restart embeds nothing, a change embeds only what has changed, and old vectors don't pile up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};

use super::{endpoint, shortened, words};
use crate::catalog::Server;
use crate::catalog::served::Item;
use crate::catalog::served::vectors::{Attempt, ToolVectors, Vector};
use crate::config::Embeddings;
use crate::services::Services;

const BATCH_SIZE: usize = 32;
const BATCH_TIMEOUT: Duration = Duration::from_secs(120);
/// Servers take turns with these, so that a small one doesn't wait for all of a large one's tools.
const MAX_BATCHES_AT_ONCE: usize = 2;
/// After a failure, searches go by words for this long, and don't each wait to fail again.
const COOL_OFF: Duration = Duration::from_secs(10);

/// Any endpoint that works at all can embed this, and quickly.
const PROBE_TEXT: &str = "hello";
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Embedder {
    services: Arc<Services>,
    permits: Semaphore,
    /// The settings under which the endpoint has last failed, and when.
    last_failure: Mutex<Option<(Arc<Embeddings>, Instant)>>,
}

/// What one server's tools are to be embedded with.
struct Job {
    config: Arc<Embeddings>,
    model: String,
    tools: Vec<Arc<Item>>,
    record_name: String,
    /// A list that only some callers see is never saved, and neither are its vectors.
    may_save: bool,
    done: watch::Sender<Option<Arc<ToolVectors>>>,
}

enum NotEmbedded {
    InputRefused,
    EndpointDown,
}

impl Embedder {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        Arc::new(Self {
            services,
            permits: Semaphore::new(MAX_BATCHES_AT_ONCE),
            last_failure: Mutex::default(),
        })
    }

    /// Returns the query's vector, and for each server the vectors that were ready in time. `None`
    /// if the endpoint fails.
    pub async fn vectors_for(
        self: &Arc<Self>,
        config: &Arc<Embeddings>,
        query: &str,
        servers: &[Arc<Server>],
    ) -> Option<(Vector, Vec<Arc<ToolVectors>>)> {
        let deadline = Instant::now() + config.timeout;
        let query = self
            .embed(config, &[&shortened(query)], config.timeout)
            .await
            .ok()?
            .pop()?;
        // Another model may come to be served under the same name. Its size usually gives it away.
        let model = format!("{}\n{}\n{}", config.url, config.model, query.dimensions());
        let wait_for = async |server: &Arc<Server>| {
            let mut attempt = self.attempt_for(config, &model, server);
            // Many tools may take minutes, and only the first searches wait for that.
            let deadline = deadline.min(attempt.began + config.timeout);
            let _ = timeout_at(deadline, attempt.vectors.wait_for(Option::is_some)).await;
            attempt.vectors.borrow().clone().unwrap_or_default()
        };
        Some((query, join_all(servers.iter().map(wait_for)).await))
    }

    /// Returns the attempt that is under way or has succeeded, or else begins one.
    fn attempt_for(
        self: &Arc<Self>,
        config: &Arc<Embeddings>,
        model: &str,
        server: &Server,
    ) -> Attempt {
        let tools = &server.served.tools;
        let mut slot = server.served.vectors.0.lock();
        if let Some(attempt) = slot.as_ref().filter(|attempt| attempt.model == model) {
            let vectors = attempt.vectors.borrow();
            let has_failed = vectors
                .as_ref()
                .is_some_and(|vectors| vectors.len() < tools.len());
            if !has_failed || attempt.began.elapsed() < COOL_OFF {
                return attempt.clone();
            }
        }
        let (done, vectors) = watch::channel(None);
        let job = Job {
            config: config.clone(),
            model: model.into(),
            tools: tools.clone(),
            record_name: server.config.state_name(),
            may_save: server.is_everyones.load(Ordering::Relaxed),
            done,
        };
        tokio::spawn(self.clone().run(job));
        let attempt = Attempt {
            model: model.into(),
            began: Instant::now(),
            vectors,
        };
        slot.insert(attempt).clone()
    }

    async fn run(self: Arc<Self>, job: Job) {
        let table = &self.services.store.vectors;
        let stored = table.get::<HashMap<String, Vector>>(&job.record_name).await;
        let mut stored = stored.ok().flatten().unwrap_or_default();

        let mut known = HashMap::new();
        let mut missing = Vec::new();
        let mut hashes = Vec::new();
        for tool in &job.tools {
            let text = text_of(tool);
            let hash = hex::encode(Sha256::digest(format!("{}\n{text}", job.model)));
            match stored.remove(&hash) {
                Some(vector) => drop(known.insert(hash.clone(), vector)),
                None => missing.push((hash.clone(), text)),
            }
            hashes.push(hash);
            tokio::task::consume_budget().await;
        }

        let stored_count = known.len();
        let mut batches: Vec<_> = missing.chunks(BATCH_SIZE).rev().collect();
        // If nobody waits any more, the server has other tools by now.
        while let Some(batch) = batches.pop().filter(|_| !job.done.is_closed()) {
            let _permit = self.permits.acquire().await;
            let (batch_hashes, texts): (Vec<_>, Vec<_>) = batch
                .iter()
                .map(|(hash, text)| (hash.clone(), text.as_str()))
                .unzip();
            match self.embed(&job.config, &texts, BATCH_TIMEOUT).await {
                Ok(vectors) => known.extend(batch_hashes.into_iter().zip(vectors)),
                // The endpoint may take fewer texts at once, or object to just one of these.
                Err(NotEmbedded::InputRefused) if batch.len() > 1 => {
                    batches.extend(batch.chunks(batch.len().div_ceil(2)))
                }
                Err(NotEmbedded::InputRefused) => {}
                Err(NotEmbedded::EndpointDown) => break,
            }
        }
        if job.may_save
            && known.len() > stored_count
            && let Err(error) = table.put(&job.record_name, &known).await
        {
            tracing::debug!("the tools' vectors are not stored: {error}");
        }

        let tools = job.tools.iter().zip(&hashes);
        let by_name = tools
            .filter_map(|(tool, hash)| Some((tool.own_name.clone(), known.get(hash)?.clone())));
        job.done.send_replace(Some(Arc::new(by_name.collect())));
    }

    async fn embed(
        &self,
        config: &Arc<Embeddings>,
        texts: &[&str],
        timeout: Duration,
    ) -> Result<Vec<Vector>, NotEmbedded> {
        if let Some((failed_config, when)) = &*self.last_failure.lock()
            && Arc::ptr_eq(failed_config, config)
            && when.elapsed() < COOL_OFF
        {
            return Err(NotEmbedded::EndpointDown);
        }
        let http_client = &self.services.http_client;
        let error = match endpoint::embed(http_client, config, texts, timeout).await {
            Ok(vectors) => return Ok(vectors),
            Err(error) => error,
        };
        tracing::warn!(
            "the embeddings endpoint has failed, and search goes by words where it must: {error}"
        );
        // One text must not take the endpoint from all users. Its status doesn't tell whose fault
        // the failure was: llama.cpp answers 500 to a text that is too long.
        let patience = PROBE_TIMEOUT.min(timeout);
        if endpoint::embed(http_client, config, &[PROBE_TEXT], patience)
            .await
            .is_ok()
        {
            return Err(NotEmbedded::InputRefused);
        }
        *self.last_failure.lock() = Some((config.clone(), Instant::now()));
        Err(NotEmbedded::EndpointDown)
    }
}

fn text_of(tool: &Item) -> String {
    let definition = tool.definition.object().unwrap_or_default();
    let field = |key| definition.str(key).unwrap_or_default();
    let name = words::spelled_out(&tool.own_name);
    shortened(&format!(
        "{name}: {} {}",
        field("title"),
        field("description")
    ))
}
