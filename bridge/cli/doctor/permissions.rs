//! What the server lets this user do. It tells only by refusing, so each subject is tried.

use std::collections::BTreeSet;
use std::time::Duration;

use async_nats::HeaderMap;
use async_nats::header::NATS_EXPECTED_STREAM;
use futures_util::StreamExt;
use inferry_schemas::{JobKind, Subjects};
use inferry_worker::QUEUE_GROUP;
use tokio::time::timeout;

use super::Report;
use super::nats::Connection;
use crate::worker::Args;

/// A name that no model and no worker has.
const NOBODY: &str = "inferry-doctor";
const ROUND_TRIP: Duration = Duration::from_secs(2);
/// Complaints come by way of another task, a moment after the message that follows them.
const LAST_COMPLAINT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Act {
    Subscribe,
    Publish,
    /// `allow_responses` can stand in for it, and no trial shows that.
    Reply,
    /// Subscribe to an operator's commands. A worker serves jobs without them.
    Obey,
}

/// Something that a worker does: a subject that stands for it, and the permission that it takes.
struct Need(Act, String, String);

/// Returns whether a worker has all that it must.
pub async fn check(
    bus: &mut Connection,
    args: &Args,
    model: Option<&str>,
    report: &mut Report,
) -> bool {
    let (nats, subjects) = (bus.client.nats().clone(), &args.bus.subjects);
    let model = model.unwrap_or(NOBODY);
    let mut needs = needs(subjects, model, &nats.new_inbox());
    let usage = |rest| format!("{}.usage.v1.{rest}", subjects.prefix());
    needs.extend(args.publish_usage.then(|| Need(Act::Publish, usage(NOBODY), usage(">"))));
    // So that no stream keeps a trial.
    let mut headers = HeaderMap::new();
    headers.insert(NATS_EXPECTED_STREAM, NOBODY);
    for Need(act, subject, _) in &needs {
        match act {
            // Outside the workers' queue group, so that it takes no job from them.
            Act::Subscribe | Act::Obey => drop(nats.subscribe(subject.clone()).await),
            _ => drop(nats.publish_with_headers(subject.clone(), headers.clone(), "".into()).await),
        }
    }
    // A user may have job subjects only within the group. No job comes for this model.
    let unserved = subjects.job(JobKind::Chat, NOBODY);
    drop(nats.subscribe(unserved.clone()).await);
    drop(nats.queue_subscribe(unserved.clone(), QUEUE_GROUP.to_owned()).await);
    // The server answers in order, so its complaints come before this echo.
    let echo = subjects.peer("doctor", NOBODY);
    if let Ok(mut inbox) = nats.subscribe(echo.clone()).await {
        let _ = nats.publish(echo, "".into()).await;
        let _ = timeout(ROUND_TRIP, inbox.next()).await;
    }
    let mut complaints = Vec::new();
    while let Ok(Some(complaint)) = timeout(LAST_COMPLAINT, bus.complaints.recv()).await {
        complaints.push(complaint);
    }

    let is_refused = |text: &str| complaints.iter().any(|complaint| complaint.contains(text));
    let plain = format!("Subscription to \"{unserved}\"");
    if is_refused(&plain) && !is_refused(&format!("{plain} using queue")) {
        let jobs = job_subjects(subjects, model);
        needs.retain(|Need(_, subject, _)| !jobs.contains(subject));
    }

    let lacking = |wanted: Act| {
        let verb =
            if matches!(wanted, Act::Subscribe | Act::Obey) { "Subscription" } else { "Publish" };
        let is_refused = |subject| is_refused(&format!("{verb} to \"{subject}\""));
        let needs =
            needs.iter().filter(|Need(act, subject, _)| *act == wanted && is_refused(subject));
        let permissions =
            BTreeSet::from_iter(needs.map(|Need(.., permission)| permission.as_str()));
        Some(Vec::from_iter(permissions).join(", ")).filter(|list| !list.is_empty())
    };
    let mut is_allowed = true;
    for (act, verb) in [(Act::Subscribe, "subscribe to"), (Act::Publish, "publish on")] {
        if let Some(list) = lacking(act) {
            report.fail(
                "permissions",
                format!("in the server's settings, let this user {verb} {list}"),
            );
            is_allowed = false;
        }
    }
    let mut lacks_nothing = is_allowed;
    for (act, loss, verb) in [
        (Act::Reply, "answers to some callers may be lost", "publish on"),
        (Act::Obey, "jobs, cancel and drain won't reach this worker", "subscribe to"),
    ] {
        if let Some(list) = lacking(act) {
            report.warn("permissions", format!("{loss}: let this user {verb} {list}"));
            lacks_nothing = false;
        }
    }
    if lacks_nothing {
        report.pass("permissions", "this user may do all that a worker does");
    }
    is_allowed
}

fn job_subjects(subjects: &Subjects, model: &str) -> Vec<String> {
    JobKind::ALL.iter().map(|&kind| subjects.job(kind, model)).collect()
}

fn needs(subjects: &Subjects, model: &str, inbox: &str) -> Vec<Need> {
    let under = |rest| format!("{}.{rest}>", subjects.prefix());
    let inboxes = inbox.rsplit_once('.').map_or(inbox, |(prefix, _)| prefix);
    let own_inbox = format!("{inboxes}.> (or set --nats-inbox-prefix to one that it may)");
    let mut public = job_subjects(subjects, model);
    public.extend([subjects.control(NOBODY, "*"), subjects.upload(NOBODY, "*"), subjects.models()]);
    let mut needs =
        Vec::from_iter(public.into_iter().map(|it| Need(Act::Subscribe, it, under("v1."))));
    needs.extend([
        Need(Act::Subscribe, subjects.peer("to", NOBODY) + ".*", under("peer.v1.")),
        Need(Act::Subscribe, "$SRV.STATS.inferry".into(), "$SRV.>".into()),
        Need(Act::Subscribe, inbox.to_owned(), own_inbox),
        Need(Act::Publish, subjects.peer("all", NOBODY), under("peer.v1.")),
        Need(Act::Publish, subjects.upload(NOBODY, "none"), under("v1.upload.")),
        Need(Act::Obey, subjects.operator("*"), subjects.operator("*")),
        Need(Act::Reply, format!("_INBOX.{NOBODY}"), "_INBOX.>".into()),
        Need(Act::Reply, format!("_R_.{NOBODY}"), "_R_.>".into()),
    ]);
    needs
}
