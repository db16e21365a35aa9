//! The table of idempotency keys, on a paused clock.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::table::{KEY_TTL, Limits};
use super::*;
use crate::caller::CallerId;
use crate::catalog::{CallTarget, Item};
use crate::telemetry::metrics::Metrics;
use crate::wire::{Failure, Json, Object, Outcome, Reply, meta};

fn table(max_keys: usize, max_result_bytes: usize) -> IdempotencyTable {
    IdempotencyTable::new(Limits {
        max_keys,
        max_result_bytes,
    })
}

fn key_with(user: &str, text: &str, mut params: Value) -> IdempotencyKey {
    params["_meta"] = json!({meta::IDEMPOTENCY_KEY: text});
    let caller = CallerId::for_test(user);
    let key = IdempotencyKey::read(&caller, "tool", &Object::of(&params));
    key.unwrap().unwrap()
}

fn key(user: &str, text: &str) -> IdempotencyKey {
    key_with(user, text, json!({}))
}

fn claim(table: &IdempotencyTable, key: &IdempotencyKey) -> Claim {
    let tool = Item {
        name: "tool".into(),
        own_name: "tool".into(),
        uncut_name: "tool".into(),
        definition: Json::EMPTY_OBJECT,
        header_params: Arc::default(),
        is_sign_in: false,
        counters: Default::default(),
    };
    let target = CallTarget {
        server: Metrics::new().server("s"),
        tool: Arc::new(tool),
    };
    let (_, messages) = tokio::sync::mpsc::channel(1);
    let call = IdempotentCall::new(target, Duration::MAX, &Json::EMPTY_OBJECT, messages);
    table.claim(key, &call)
}

fn run(table: &IdempotencyTable, key: &IdempotencyKey, result: Value) {
    assert!(matches!(claim(table, key), Claim::Granted));
    table.finish(key, &Ok(Reply::Result(Object::of(&result))));
}

/// What a retry would be told, in a word or two.
fn lookup(table: &IdempotencyTable, key: &IdempotencyKey) -> String {
    match table.find(key) {
        None => "free".into(),
        Some(EarlierCall::Different) => "different".into(),
        Some(EarlierCall::Running(_)) => "running".into(),
        Some(EarlierCall::Finished(_, Ok(reply))) => reply.payload().to_json().text().into(),
        Some(EarlierCall::Finished(_, Err(failure))) => format!("{:?}", failure.outcome),
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_granted_once_and_then_gives_its_result_until_it_expires() {
    let table = table(10, 1000);
    let key = key("ann", "k");
    assert!(matches!(claim(&table, &key), Claim::Granted));
    assert!(matches!(claim(&table, &key), Claim::Taken(_)));
    assert_eq!(lookup(&table, &key), "running");

    table.finish(&key, &Ok(Reply::empty()));
    tokio::time::advance(KEY_TTL - Duration::from_secs(1)).await;
    table.sweep();
    assert_eq!(lookup(&table, &key), "{}");

    tokio::time::advance(Duration::from_secs(1)).await;
    table.sweep();
    assert_eq!(lookup(&table, &key), "free");
}

#[tokio::test]
async fn a_key_belongs_to_one_caller_and_one_call() {
    let table = table(10, 1000);
    run(&table, &key("ann", "k"), json!({}));
    assert_eq!(lookup(&table, &key("bob", "k")), "free");
    let other_arguments = key_with("ann", "k", json!({"arguments": {"n": 1}}));
    assert_eq!(lookup(&table, &other_arguments), "different");
}

#[tokio::test]
async fn only_a_call_that_was_not_sent_frees_its_key() {
    for (outcome, expected) in [(Outcome::NotSent, "free"), (Outcome::Unknown, "Unknown")] {
        let table = table(10, 1000);
        let key = key("ann", "k");
        claim(&table, &key);
        table.finish(&key, &Err(Failure::disconnected(outcome, "lost").into()));
        assert_eq!(lookup(&table, &key), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_round_that_the_server_asked_for_runs_and_it_renews_the_key() {
    let table = table(10, 1000);
    let round = |state: &str| key_with("ann", "k", json!({"requestState": state}));
    let input_required = json!({"resultType": "input_required", "requestState": "one"});
    run(&table, &key("ann", "k"), input_required.clone());
    assert_eq!(lookup(&table, &round("two")), input_required.to_string());

    tokio::time::advance(KEY_TTL / 2).await;
    run(&table, &round("one"), json!({}));
    tokio::time::advance(KEY_TTL / 2).await;
    table.sweep();
    assert_eq!(lookup(&table, &round("one")), "{}");
}

#[tokio::test]
async fn the_oldest_result_gives_way_but_its_key_stays() {
    let table = table(10, 250);
    let result = json!({"text": "x".repeat(60)});
    for text in ["a", "b", "c"] {
        run(&table, &key("ann", text), result.clone());
    }
    assert_eq!(lookup(&table, &key("ann", "a")), "Unknown");
    assert_eq!(lookup(&table, &key("ann", "b")), result.to_string());
}

#[tokio::test]
async fn a_full_table_refuses_new_keys_and_keeps_the_old() {
    let table = table(2, 1000);
    run(&table, &key("ann", "a"), json!({}));
    claim(&table, &key("ann", "b"));
    assert!(matches!(claim(&table, &key("ann", "c")), Claim::TableFull));
    assert!(matches!(claim(&table, &key("ann", "a")), Claim::Taken(_)));
}

#[tokio::test]
async fn a_user_who_fills_the_table_costs_nobody_else_a_key_or_a_result() {
    let table = table(8, 300);
    let result = json!({"text": "x".repeat(60)});
    run(&table, &key("quiet", "early"), result.clone());
    for number in 0..7 {
        run(&table, &key("noisy", &number.to_string()), result.clone());
    }
    assert!(matches!(
        claim(&table, &key("noisy", "more")),
        Claim::TableFull
    ));
    assert!(matches!(
        claim(&table, &key("quiet", "late")),
        Claim::Granted
    ));
    assert_eq!(lookup(&table, &key("quiet", "early")), result.to_string());
    assert_eq!(lookup(&table, &key("noisy", "0")), "Unknown");
}
