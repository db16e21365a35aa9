//! Who gets the room when there is too little.

use super::*;

async fn granted(leasing: Leasing) -> Lease<Server> {
    leasing.await.unwrap().unwrap()
}

async fn refusal(leasing: Leasing) -> String {
    let failure = leasing.await.unwrap().err().unwrap();
    assert_eq!(failure.code, FailureCode::Overloaded);
    assert_eq!(failure.outcome, Outcome::NotSent);
    failure.cause
}

/// Lets every task that can run do so, in the order in which they were spawned.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

/// Queues a lease for each name, whose first letter is its user. Returns the names in the order in
/// which they are served, once `blocker` is gone.
async fn order_served(
    names: &[&'static str],
    lease: impl Fn(&str, u64) -> Leasing,
    blocker: impl Sized,
) -> Vec<&'static str> {
    let order = Arc::new(Mutex::new(Vec::new()));
    let mut tasks = Vec::new();
    for (thread, &name) in (1..).zip(names) {
        let leasing = lease(&name[..1], thread);
        let order = order.clone();
        tasks.push(tokio::spawn(async move {
            let _lease = granted(leasing).await;
            order.lock().push(name);
            settle().await;
        }));
        settle().await;
    }
    drop(blocker);
    futures_util::future::try_join_all(tasks).await.unwrap();
    order.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn waiters_for_a_call_take_turns_by_user() {
    let rig = Rig::new(4, Duration::ZERO);
    rig.configure(|_, server| server.max_calls = 1);
    let blocker = rig.hold(0).await;
    let on_one_session = |user: &str, _| rig.lease_as("ann", 0, call_of(user));
    let order = order_served(&["a1", "a2", "a3", "b1", "b2"], on_one_session, blocker).await;
    assert_eq!(order, ["a1", "b1", "a2", "b2", "a3"]);
}

#[tokio::test(start_paused = true)]
async fn waiters_for_a_session_take_turns_by_user() {
    let rig = Rig::new(1, Duration::ZERO);
    let blocker = rig.hold(0).await;
    let order = order_served(
        &["a1", "a2", "b1"],
        |user, thread| rig.call(user, thread),
        blocker,
    )
    .await;
    assert_eq!(order, ["a1", "b1", "a2"]);
}

#[tokio::test(start_paused = true)]
async fn starts_are_bounded_and_take_turns_by_user() {
    let rig = Rig::new(10, Duration::ZERO);
    rig.configure(|pool, _| pool.max_starting = 1);
    let began = Instant::now();
    let order = order_served(
        &["a1", "a2", "a3", "a4", "b1"],
        |user, thread| rig.call(user, thread),
        (),
    )
    .await;
    assert_eq!(order, ["a1", "a2", "b1", "a3", "a4"]);
    assert_eq!(began.elapsed().as_secs(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_cannot_take_the_place_that_was_freed_for_a_waiter() {
    let rig = Rig::new(4, Duration::ZERO);
    rig.configure(|_, server| server.max_calls = 1);
    let blocker = rig.hold(0).await;
    let waiter = rig.lease(0);
    settle().await;
    let newcomer = rig.lease(0);
    drop(blocker);
    let _lease = granted(waiter).await;
    assert!(
        refusal(newcomer)
            .await
            .contains("maxConcurrentCalls within 5s")
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_cancelled_as_its_turn_comes_passes_it_on() {
    let rig = Rig::new(4, Duration::ZERO);
    rig.configure(|_, server| server.max_calls = 1);
    let blocker = rig.hold(0).await;
    let [first, second] = [rig.lease(0), rig.lease(0)];
    settle().await;
    drop(blocker);
    first.abort();
    granted(second).await;
    assert!(rig.pool.table.lock().is_unused());
}

#[tokio::test(start_paused = true)]
async fn those_who_wait_for_one_session_all_get_it() {
    let rig = Rig::new(1, Duration::ZERO);
    let blocker = rig.hold(0).await;
    let [first, _between, second] = [rig.lease(1), rig.lease(2), rig.lease(1)];
    settle().await;
    drop(blocker);
    let _both = (granted(first).await, granted(second).await);
}

#[tokio::test(start_paused = true)]
async fn the_user_with_the_most_sessions_gives_way_or_waits() {
    let rig = Rig::new(4, Duration::ZERO);
    granted(rig.call("quiet", 0)).await;
    for thread in 0..6 {
        granted(rig.call("noisy", thread)).await;
    }
    assert_eq!(rig.scopes(), ["noisy3", "noisy4", "noisy5", "quiet0"]);
    granted(rig.call("new", 0)).await;
    assert_eq!(rig.scopes(), ["new0", "noisy4", "noisy5", "quiet0"]);

    let _busy = (
        granted(rig.call("noisy", 4)).await,
        granted(rig.call("noisy", 5)).await,
    );
    let one_more = rig.call("noisy", 6);
    settle().await;
    granted(rig.call("late", 0)).await;
    assert!(refusal(one_more).await.contains("under maxSessions"));
}

#[tokio::test(start_paused = true)]
async fn an_optional_listing_evicts_no_session() {
    let rig = Rig::new(2, Duration::ZERO);
    granted(rig.call("ann", 0)).await;
    granted(rig.call("ann", 1)).await;
    refusal(rig.lease_as("ann", 2, LeaseKind::Optional)).await;
    assert_eq!(rig.scopes(), ["ann0", "ann1"]);
}

#[tokio::test(start_paused = true)]
async fn a_users_limits_hold_only_her_back() {
    let rig = Rig::new(10, Duration::ZERO);
    rig.configure(|pool, _| {
        pool.per_user.max_sessions = Some(1);
        pool.per_user.max_calls = Some(2);
    });
    let first = rig.hold(0).await;
    assert!(refusal(rig.lease(1)).await.contains("perUser.maxSessions"));
    let second = rig.hold(0).await;
    assert!(refusal(rig.lease(0)).await.contains("perUser.maxCalls"));
    granted(rig.call("bob", 0)).await;

    let waiter = rig.lease(1);
    settle().await;
    drop((first, second));
    granted(waiter).await;
    assert_eq!(rig.scopes(), ["ann1", "bob0"]);
}

#[tokio::test(start_paused = true)]
async fn a_servers_own_limit_binds_below_the_pools() {
    let rig = Rig::new(10, Duration::ZERO);
    rig.configure(|_, server| server.max_sessions = Some(1));
    let busy = rig.hold(0).await;
    assert!(
        refusal(rig.call("bob", 0))
            .await
            .contains("the server's maxSessions")
    );
    let waiter = rig.call("bob", 0);
    settle().await;
    drop(busy);
    granted(waiter).await;
    assert_eq!(rig.scopes(), ["bob0"]);
}

#[tokio::test(start_paused = true)]
async fn precious_state_gives_way_to_another_user_only_after_five_idle_minutes() {
    let rig = Rig::new(1, Duration::ZERO);
    rig.configure(|_, server| {
        server.is_state_precious = true;
        server.idle_timeout = 3600 * SECOND;
    });
    drop(granted(rig.call("ann", 0)).await);
    drop(granted(rig.call("ann", 1)).await);
    sleep(280 * SECOND).await;
    assert!(refusal(rig.call("bob", 0)).await.contains("maxSessions"));
    sleep(20 * SECOND).await;
    granted(rig.call("bob", 0)).await;
}

#[tokio::test(start_paused = true)]
async fn the_largest_tenant_gives_way_even_if_each_of_its_users_has_less() {
    let rig = Rig::new(5, Duration::ZERO);
    for (user, thread) in [
        ("a/ann", 0),
        ("a/ann", 1),
        ("b/x", 0),
        ("b/y", 0),
        ("b/z", 0),
    ] {
        drop(granted(rig.call(user, thread)).await);
    }
    for newcomer in ["b/w", "c/v"] {
        drop(granted(rig.call(newcomer, 0)).await);
    }
    assert_eq!(rig.scopes(), ["ann0", "ann1", "v0", "w0", "z0"]);
}
