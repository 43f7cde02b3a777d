//! Each engine, asked once.

use std::time::Duration;

use inferry_engine::{Connected, EngineError};

use super::{Report, within};
use crate::engines::EngineFlags;

const TIMEOUT: Duration = Duration::from_secs(30);
const NO_ANSWER: &str = "start the engine with its gRPC server on, as in `vllm serve --grpc` \
    (TensorRT-LLM needs the package smg-grpc-proto for that), wait until it has loaded its model, and give that port to --engine";

/// Goes on with those that answer, if a worker would.
pub async fn check(
    flags: &EngineFlags,
    model: Option<&str>,
    report: &mut Report,
) -> Option<Connected> {
    let mut engines = report.need("engine", flags.engines(model))?;
    let findings = engines.examine().await;
    if findings.is_empty() {
        report.fail("engine", "no name or file gives an address yet, so a worker would wait");
        return None;
    }
    for (server, outcome) in &findings {
        let (url, protocol) = (&server.url, server.protocol.map_or("", |it| it.name()));
        match outcome {
            Ok(info) => {
                let model = info.model.as_deref().unwrap_or("a model with no name");
                let context = info.context_length;
                let what = format!("serves {model}, with a context of {context} tokens");
                report.pass("engine", format!("{url} speaks {protocol} and {what}"));
            }
            Err(EngineError::Unimplemented(problem)) => report.fail(
                "engine",
                format!("{url}: {problem}: check --backend, and that this is the engine's port"),
            ),
            Err(EngineError::Nonsense(problem)) => {
                report.fail("engine", format!("{url}: {problem}"))
            }
            Err(error) => report.fail("engine", format!("{url}: {error}: {NO_ANSWER}")),
        }
    }
    let has_role =
        |role| findings.iter().any(|(server, found)| server.role == role && found.is_ok());
    let is_unfit = |found: &Result<_, _>| {
        matches!(found, Err(EngineError::Unimplemented(_) | EngineError::Nonsense(_)))
    };
    if findings.iter().any(|(server, found)| !has_role(server.role) || is_unfit(found)) {
        return None;
    }
    let connect = async { Ok(engines.connect().await?) };
    report.need("engine", within(TIMEOUT, NO_ANSWER, connect).await)
}
