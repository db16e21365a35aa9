//! Replaces a server's processes, as after its code has been edited.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::catalog::{Catalog, Instance};
use crate::install::Check;
use crate::wire::Failure;

const UPDATE_WAIT: Duration = Duration::from_secs(30);

impl Catalog {
    /// For each way in which the server is run: how many sessions were replaced, or else why a new
    /// one couldn't be listed, so that the old ones stay. `is_update` renews a locked package too.
    pub async fn restart(&self, name: &str, is_update: bool) -> Vec<Result<usize, Failure>> {
        // The windows that are closed just now must not get the old version's lists either.
        self.store().listings.forget(name).await;
        let mut kinds = HashMap::<_, Vec<_>>::new();
        for instance in self.context.instances.all() {
            let can_run = instance.launch.is_some() && !instance.upstream.retired.is_cancelled();
            if instance.name() == name && can_run {
                kinds.entry(instance.kind()).or_default().push(instance);
            }
        }
        let outcomes = join_all(kinds.values().map(|alike| restart_alike(alike, is_update))).await;
        self.start_eager_servers();
        outcomes
    }
}

/// One trial stands for all, so that ten idle windows don't start ten processes.
async fn restart_alike(instances: &[Arc<Instance>], is_update: bool) -> Result<usize, Failure> {
    let is_awake = |it: &&Arc<Instance>| !it.delegate().is_some_and(|shim| shim.is_suspended());
    let awake = instances.iter().find(is_awake);
    let awake = awake.ok_or_else(|| Failure::unavailable("its window is suspended"))?;
    // The launcher would have brought the latest release. This mends a damaged install too.
    if let Some(package) = awake.package().filter(|it| is_update || !it.is_locked())
        && package.status().is_some()
    {
        let _ = tokio::time::timeout(UPDATE_WAIT, package.check(Check::Renewal)).await;
    }
    let listing = awake.try_fresh().await?;
    let replacing = instances.iter().map(|it| it.replace_sessions(&listing));
    Ok(join_all(replacing).await.into_iter().sum())
}
