//! A tool call, as a pipeline of steps. Each step has a file.
//!
//! | Step | What it does |
//! |---|---|
//! | `resolve` | Binds the call to the server that the tool's name leads to |
//! | `deduplicate` | Gives a retry the result of the call that had its idempotency key |
//! | `rejoin` | Without a key, gives a retry the call that its caller has left |
//! | `sign_in` | Has a user sign in to a server that needs her own tokens |
//! | `project` | Refuses a client that is in another project than the server works on |
//! | `keyed` | With an idempotency key, runs the following steps once, in a task that outlives the request |
//! | `outlast` | Without one, keeps a call that outlasts its caller's patience |
//! | `authorize` | Applies the rate limit and the hooks. A new check on calls goes here |
//! | `confirm` | Holds the call until a person agrees |
//! | `dispatch` | Sends the call, at most once, and waits for the reply |
//! | `transform` | Rewrites the paths and links in the result, and names the files that have changed |
//! | `inspect` | Shows the result to the hooks, which may replace or withhold it |
//! | `explain` | Tells a model what was wrong with the arguments that it gave `call_tool` |
//! | `notify` | Tells the caller if her earlier session was lost |
//! | `paginate` | Cuts a long result into pages |
//! | `record` | Keeps the call's record, and tells the metrics, the logs, the trace and the audit log how it ended |
//!
//! The proxy answers two tools by itself, in `search` and `read_result`.

mod authorize;
mod confirm;
mod deduplicate;
mod dispatch;
mod explain;
mod inspect;
mod keyed;
mod matching_lines;
mod notify;
mod outlast;
mod paginate;
mod project;
mod read_result;
mod record;
mod rejoin;
mod resolve;
mod search;
mod sign_in;
mod task_result;
mod tool_call;
mod transform;

use std::sync::Arc;

use self::authorize::{BoundCall, authorize};
use self::confirm::{Confirmed, confirm};
use self::deduplicate::{Attempt, deduplicate};
use self::dispatch::dispatch;
use self::inspect::{has_result_hooks, inspect};
use self::keyed::KeyedRun;
use self::notify::notify_of_reset;
use self::paginate::paginate;
use self::record::CallRecorder;
use self::rejoin::rejoin;
use self::resolve::resolve;
pub use self::task_result::finish_task_result;
use self::tool_call::{CallKind, ToolCall};
use self::transform::transform;
use super::client::held;
use super::context::RequestContext;
use super::error::CallError;
use super::rewrite::Mount;
use super::task_origins::OriginatingCall;
use crate::wire::{Object, Reply, era, meta};

/// Serves `tools/call`.
pub async fn call_tool(request: &Arc<RequestContext>, params: Object) -> Reply {
    let call = match ToolCall::parse(request, params).await {
        Ok(call) => call,
        Err(error) => return error.into(),
    };
    let page_size = request.snapshot.profile.max_result_chars;
    let mut recorder = CallRecorder::start(request, &call);
    let kind = call.kind;
    let mut result = match kind {
        CallKind::Direct | CallKind::Wrapped | CallKind::WrappedReadOnly => {
            run_pipeline(request, call, &mut recorder).await
        }
        CallKind::Search => {
            let found = Box::pin(search::answer(request, call.arguments())).await;
            found.map(Reply::Result)
        }
        CallKind::ReadResult => {
            let page_size = page_size.unwrap_or(usize::MAX);
            let page = Box::pin(read_result::answer(request, call.arguments(), page_size)).await;
            page.map(Reply::Result).map_err(CallError::from)
        }
        CallKind::Mistaken(mistake) => mistake.reply(&call.name).map_err(CallError::from),
    };
    if let (Ok(Reply::Result(result)), Some(limit)) = (&mut result, page_size)
        && kind != CallKind::ReadResult
    {
        paginate(request, limit, result);
    }
    recorder.finish(result)
}

async fn run_pipeline(
    request: &Arc<RequestContext>,
    call: ToolCall,
    recorder: &mut CallRecorder,
) -> Result<Reply, CallError> {
    request.order.wait_for_earlier().await;
    let mut resolution = resolve(request, &call, recorder).await?;

    // A retry skips the route and the checks, whose refusal would deny that the first call had run.
    let key = match deduplicate(request, &call, &resolution, recorder).await? {
        Attempt::First(key) => key,
        Attempt::Retry(reply) => return Ok(reply),
    };
    if request.is_stale_continuation {
        return Err(held::invalid_state().into());
    }
    if key.is_none()
        && let Some(result) = rejoin(request, &call, recorder).await
    {
        return result;
    }

    if let Some(server) = sign_in::server_to_sign_in_to(&resolution) {
        let tool_call = resolution.is_ok().then_some(&call);
        match Box::pin(sign_in::sign_in(request, server, tool_call)).await {
            Ok(()) if tool_call.is_some() => return Ok(sign_in::success(server)),
            Ok(()) => resolution = Box::pin(resolve(request, &call, recorder)).await?,
            Err(failure) => {
                recorder.set_unlisted_target(server, &call.name);
                return Err(failure.into());
            }
        }
    }
    let call = resolve::into_bound_call(request, call, resolution, recorder)?;

    project::check(request, &call.route.server, &call.params).await?;

    // A keyed call may only wait for an earlier one, and a stateless server's may get another process.
    if key.is_some() || call.binding.instance().connection().is_stateless {
        request.order.release();
    }
    match key {
        Some(key) => Box::pin(keyed::run_once(request, *key, call, recorder)).await,
        None => outlast::run(request, call, recorder).await,
    }
}

async fn check_and_execute(
    request: &RequestContext,
    mut call: Box<BoundCall>,
    keyed: Option<&mut KeyedRun>,
) -> Result<Reply, CallError> {
    authorize(request, &mut call).await?;
    let confirmed = confirm(request, &mut call).await?;
    // The key is taken only now, so that a crash during the wait for a person leaves it unused.
    match keyed {
        Some(keyed) => Box::pin(keyed.with_key(request, execute(request, call, confirmed))).await,
        None => execute(request, call, confirmed).await,
    }
}

/// The steps that reach the server, and those that decide what its reply becomes.
async fn execute(
    request: &RequestContext,
    mut call: Box<BoundCall>,
    confirmed: Option<Box<Confirmed>>,
) -> Result<Reply, CallError> {
    let server = call.route.server.clone();
    let mount = Mount::new(request, &call.binding);
    let is_wrapped = call.kind != CallKind::Direct;
    let is_inspected = has_result_hooks(&request.snapshot.settings);
    let edits_results = is_inspected || mount.is_some();
    let origin = (is_wrapped || edits_results).then(|| OriginatingCall {
        tool: call.route.item.clone(),
        arguments: call.arguments(),
        meta: call.params.get(meta::META).filter(|_| is_inspected),
        baseline: mount.as_ref().and_then(|it| it.baseline_for(&call.route)),
    });

    let mut reply = dispatch(request, &mut call, mount.as_ref()).await?;

    match (&mut reply, mount) {
        (Reply::Result(result), mount) => {
            transform(request, &server, mount, origin.as_ref(), result).await
        }
        (Reply::Error(error), Some(mount)) => Box::pin(mount.rewrite_error(error)).await,
        (Reply::Error(_), None) => {}
    }
    if let (Reply::Result(result), Some(confirmed)) = (&reply, confirmed) {
        confirmed.pass_to_next_round(request, result);
    }
    if let (Reply::Result(result), Some(origin)) =
        (&mut reply, origin.as_ref().filter(|_| edits_results))
    {
        if let Some(task_id) = era::created_task(result) {
            let origins = &request.relay.task_origins;
            origins.remember(&request.owner(), task_id, origin.clone());
        }
        if is_inspected && era::has_tool_output(result) {
            Box::pin(inspect(request, &server, Some(origin), result)).await?;
        }
    }
    if let Some(origin) = origin.filter(|_| is_wrapped) {
        explain::explain(&origin, &mut reply);
    }
    if let Reply::Result(result) = &mut reply {
        notify_of_reset(request, &call.binding, result);
    }
    Ok(reply)
}
