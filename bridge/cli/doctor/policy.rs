//! The policy file: whether it reads, and whether the model's workers hold the same rules.

use inferry_client::Client;
use inferry_schemas::Subjects;
use inferry_tenants::Policy;

use super::Report;
use crate::status::Fleet;

pub async fn compare(
    policy: &Policy,
    fleet: Option<(&Client, &Subjects)>,
    model: Option<&str>,
    report: &Report,
) {
    let (digest, tenants) = (policy.digest(), policy.listed.len());
    let fleet = match fleet {
        Some((client, subjects)) => Fleet::ask(client, subjects, None).await.ok(),
        None => None,
    };
    let models = fleet.iter().flat_map(|fleet| &fleet.models);
    let served = models.filter(|it| model.is_none_or(|model| it.model == model));
    let mut others = served.flat_map(|it| &it.policies).filter(|other| **other != digest);
    match others.next() {
        Some(other) => report.warn(
            "policy",
            format!(
                "workers hold different policies: this one is {digest}, and one that runs has \
                 {other}. Give them one --policy, and send them SIGHUP"
            ),
        ),
        None if digest == "none" => {
            report.pass("policy", "tenants have equal shares, and no limits")
        }
        None => report.pass("policy", format!("{digest}, which lists {tenants} tenants")),
    }
}
