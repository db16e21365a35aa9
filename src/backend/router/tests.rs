//! Whom the router gives each message to.

use std::time::Duration;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::*;
use crate::backend::Audience;
use crate::wire::ErrorCode;

const LINGER: Duration = Duration::from_secs(60);

struct Rig {
    router: MessageRouter,
    /// For each message that belonged to no request, the user that it was known to concern.
    unsolicited: Arc<Mutex<Vec<Option<String>>>>,
}

struct Call {
    id: u64,
    mailbox: mpsc::Receiver<Box<Mail>>,
}

impl Rig {
    fn new() -> Self {
        let unsolicited = Arc::new(Mutex::new(Vec::new()));
        let heard = unsolicited.clone();
        let router = MessageRouter::new(Arc::new(move |_, caller: Option<CallerId>| {
            heard
                .lock()
                .push(caller.map(|caller| caller.user.to_string()));
        }));
        Self {
            router,
            unsolicited,
        }
    }

    fn call(&self, user: &str) -> Call {
        let context = CallerContext {
            id: CallerId::for_test(user),
            linger: LINGER,
            audience: Audience::Caller,
        };
        let (id, mailbox) = self
            .router
            .enter(Requester::Caller(context, Credentials::default()));
        Call { id, mailbox }
    }

    fn notify(&self, method: Method, params: Value) {
        self.router
            .route_notification(method, Object::of(&params), None);
    }

    fn reply(&self, call: &Call, result: Value) {
        let reply = Reply::Result(Object::of(&result));
        self.router.finish(&Json::of(&call.id), Ok(reply));
    }

    fn ask(
        &self,
        origin: Option<u64>,
    ) -> (Option<RoutedRequest>, impl Future<Output = Reply> + use<>) {
        let (request, answer) =
            ServerRequest::open(Method::Elicit, Object::default(), &CancellationToken::new());
        (
            self.router
                .route_request(Json::of(&1), request.unwrap(), origin),
            answer,
        )
    }
}

impl Call {
    fn received(&mut self) -> Vec<&'static str> {
        std::iter::from_fn(|| self.mailbox.try_recv().ok().map(|mail| *mail))
            .map(|mail| match mail {
                Mail::ServerMessage(ServerMessage::Notification(..)) => "notification",
                Mail::ServerMessage(ServerMessage::Request(_)) => "request",
                Mail::End(_) => "end",
            })
            .collect()
    }
}

#[test]
fn replies_and_progress_go_by_id() {
    let rig = Rig::new();
    let mut ann = rig.call("ann");
    let mut bob = rig.call("bob");
    rig.notify(Method::Progress, json!({"progressToken": ann.id}));
    rig.reply(&bob, json!({}));
    assert_eq!(ann.received(), ["notification"]);
    assert_eq!(bob.received(), ["end"]);
}

#[tokio::test]
async fn a_message_that_could_be_for_either_of_two_callers_reaches_neither() {
    let rig = Rig::new();
    let mut ann = rig.call("ann");
    let mut bob = rig.call("bob");
    rig.notify(Method::Log, json!({}));
    let (_, answer) = rig.ask(None);
    assert_eq!(answer.await.error_code(), Some(ErrorCode::METHOD_NOT_FOUND));
    assert!(ann.received().is_empty() && bob.received().is_empty());

    rig.ask(Some(ann.id)).0.unwrap();
    assert_eq!(ann.received(), ["request"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_was_given_up_counts_until_it_would_have_expired() {
    let rig = Rig::new();
    let ann = rig.call("ann");
    rig.router.leave(ann.id, Outcome::Unknown);
    let mut bob = rig.call("bob");
    rig.notify(Method::Log, json!({}));
    assert!(bob.received().is_empty());

    tokio::time::advance(LINGER).await;
    rig.notify(Method::Log, json!({}));
    assert_eq!(bob.received(), ["notification"]);
}

#[test]
fn a_message_about_a_task_goes_to_whoever_began_the_task() {
    let rig = Rig::new();
    let ann = rig.call("ann");
    rig.reply(&ann, json!({"task": {"taskId": "t"}}));
    let mut bob = rig.call("bob");
    rig.notify(Method::Log, json!({"taskId": "t"}));
    assert!(bob.received().is_empty());
    assert_eq!(*rig.unsolicited.lock(), [Some("ann".into())]);
}

#[test]
fn a_full_mailbox_still_takes_the_reply() {
    let rig = Rig::new();
    let mut ann = rig.call("ann");
    for _ in 0..2 * ServerMessage::QUEUE_SIZE {
        rig.notify(Method::Log, json!({}));
    }
    rig.reply(&ann, json!({}));
    let received = ann.received();
    assert_eq!((received.len(), received.last()), (257, Some(&"end")));
}

#[test]
fn an_answer_is_wanted_until_the_last_call_that_may_have_asked_has_ended() {
    use oneshot::error::TryRecvError::{Closed, Empty};
    let rig = Rig::new();
    let calls = [rig.call("ann"), rig.call("ann")];
    let mut routed = rig.ask(None).0.unwrap();
    rig.reply(&calls[1], json!({}));
    assert_eq!(routed.unwanted.try_recv(), Err(Empty));
    rig.reply(&calls[0], json!({}));
    assert_eq!(routed.unwanted.try_recv(), Err(Closed));
}
