//! The fleet as tables of models, tenants, workers, engines and errors.

use inferry_schemas::Tenant;

use super::fleet::{Detail, Fleet, Model, Worker};
use crate::terminal::{one_line, table};

const NOBODY: &str = "No worker answers. Start one with `inferry worker`, or check --prefix and \
    this user's permissions.\n";
const NO_DETAIL: &str = "Load, engines and errors need permission to publish on $SRV.STATS.inferry, in \
    the fleet's own account.\n";

pub fn of(fleet: &Fleet) -> String {
    if fleet.workers.is_empty() {
        return NOBODY.to_owned();
    }
    let detailed = || fleet.workers.iter().filter_map(|it| Some((it, it.detail.as_ref()?)));
    let by_model = fleet.workers.chunk_by(|a, b| a.model == b.model);
    let models =
        fleet.models.iter().zip(by_model).map(|(model, workers)| model_row(model, workers));
    let engines = detailed().flat_map(|(worker, detail)| {
        detail.load.engines.iter().map(|engine| {
            let state = if engine.protocol.is_some() { "up" } else { "DOWN" };
            let protocol = engine.protocol.as_deref().unwrap_or_default();
            let calls = engine.calls.to_string();
            [&engine.url, &short(worker), state, protocol, &engine.role, &calls].map(str::to_owned)
        })
    });
    let errors = detailed().flat_map(|(worker, detail)| {
        let errors = detail.load.errors.iter();
        errors.map(|(kind, count)| [kind.clone(), short(worker), count.to_string()])
    });
    let tenants = fleet.models.iter().flat_map(|model| {
        // A fleet that nobody shares needs no table.
        let is_shared = model.tenants.keys().any(|name| name != Tenant::default().as_str());
        model.tenants.iter().filter(move |_| is_shared).map(|(name, it)| {
            let counts = [it.slots_busy, it.jobs_waiting, it.prompt_tokens, it.completion_tokens];
            let [slots, waiting, prompt, sampled] = counts.map(|count| count.to_string());
            [name.clone(), model.model.clone(), slots, waiting, prompt, sampled]
        })
    });
    let mut tables = vec![
        table("MODEL WORKERS READY SLOTS WAITING TOKENS/S CONTEXT FINGERPRINT", models),
        table("TENANT MODEL SLOTS WAITING PROMPT SAMPLED", tenants),
        table(
            "WORKER HOST SITE MODEL STATE VERSION UP SLOTS WAITING TOKENS/S JOBS ERRORS POLICY",
            fleet.workers.iter().map(worker_row),
        ),
        table("ENGINE WORKER STATE PROTOCOL ROLE CALLS", engines),
        table("ERROR WORKER JOBS", errors),
    ];
    tables.extend(detailed().next().is_none().then(|| NO_DETAIL.to_owned()));
    tables.extend(fleet.models.iter().filter(|model| model.policies.len() > 1).map(|model| {
        let name = one_line(&model.model);
        format!(
            "The workers of {name} hold different policies. Give them one, and send them SIGHUP.\n"
        )
    }));
    tables.retain(|table| !table.is_empty());
    tables.join("\n")
}

fn model_row(model: &Model, workers: &[Worker]) -> [String; 8] {
    let details = Vec::from_iter(workers.iter().filter_map(|worker| worker.detail.as_ref()));
    let ready = total(&details, |detail| (detail.load.state == "ready").into());
    let [slots, waiting, pace] = load_cells(&details);
    let context = model.context_length.map(|length| length.to_string()).unwrap_or_default();
    let fingerprints = Vec::from_iter(model.fingerprints.iter().cloned()).join(", ");
    let (name, workers) = (model.model.clone(), model.workers.to_string());
    [name, workers, ready, slots, waiting, pace, context, fingerprints]
}

fn worker_row(worker: &Worker) -> [String; 13] {
    let cell = |read: fn(&Detail) -> String| worker.detail.as_ref().map(read).unwrap_or_default();
    let [slots, waiting, pace] = load_cells(worker.detail.as_ref().as_slice());
    [
        short(worker),
        cell(|detail| detail.host.clone()),
        cell(|detail| detail.site.clone()),
        worker.model.clone(),
        cell(|detail| detail.load.state.clone()),
        cell(|detail| detail.version.clone()),
        cell(|detail| age(&detail.started).unwrap_or_default()),
        slots,
        waiting,
        pace,
        cell(|detail| detail.jobs_ended.to_string()),
        cell(|it| it.load.errors.values().copied().fold(0, u64::saturating_add).to_string()),
        cell(|detail| detail.load.policy.clone().filter(|it| it != "none").unwrap_or_default()),
    ]
}

fn load_cells(details: &[&Detail]) -> [String; 3] {
    let busy = total(details, |detail| detail.load.slots_busy);
    let slots = total(details, |detail| detail.load.slots);
    let pace = details.iter().filter_map(|detail| detail.tokens_per_second).reduce(|a, b| a + b);
    [
        if details.is_empty() { String::new() } else { format!("{busy}/{slots}") },
        total(details, |detail| detail.load.jobs_waiting),
        pace.map(|pace| format!("{pace:.0}")).unwrap_or_default(),
    ]
}

fn total(details: &[&Detail], read: fn(&Detail) -> usize) -> String {
    let sum = details.iter().map(|detail| read(detail)).reduce(usize::saturating_add);
    sum.map(|sum| sum.to_string()).unwrap_or_default()
}

fn short(worker: &Worker) -> String {
    worker.id.chars().take(inferry_worker::SHORT_ID_CHARS).collect()
}

fn age(started: &str) -> Option<String> {
    let seconds = jiff::Timestamp::now().duration_since(started.parse().ok()?).as_secs().max(0);
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    Some(format!("{}{unit}", seconds / size))
}
