use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use inferry_engine::{Connected, Engines, Options, Protocol};
use inferry_text::{FILE_NAMES, Files, TOKENIZER_FILES};

const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct EngineFlags {
    /// An engine's gRPC address, such as http://127.0.0.1:8000, or dns://HOST:PORT for each of a
    /// name's addresses; repeat it for more
    #[arg(
        long,
        env = "INFERRY_ENGINE",
        value_name = "URL",
        required_unless_present = "engine_file",
        value_delimiter = ','
    )]
    engine: Vec<String>,
    /// A file with an engine's address on each line, which is read again as it changes
    #[arg(long, env = "INFERRY_ENGINE_FILE", value_name = "FILE")]
    engine_file: Option<PathBuf>,
    /// A prefill server, which makes each --engine a decode server; repeat it for more
    #[arg(long, env = "INFERRY_PREFILL", value_name = "URL", value_delimiter = ',')]
    prefill: Vec<String>,
    /// The engines' protocol: vllm-smg, vllm-native, sglang-smg, sglang-native or trtllm; or vllm
    /// or sglang, for either of theirs [default: detected]
    #[arg(long, env = "INFERRY_BACKEND", value_name = "NAME", value_parser = backend)]
    backend: Option<Backend>,
    /// A PEM file of certificates to trust for https:// engines, beside the system's
    #[arg(long, env = "INFERRY_ENGINE_CA", value_name = "FILE")]
    engine_ca: Option<PathBuf>,
}

#[derive(Clone)]
struct Backend(Vec<Protocol>);

fn backend(name: &str) -> Result<Backend, String> {
    let is_named = |protocol: &Protocol| {
        [Some(protocol.name()), protocol.name().split('-').next()].contains(&Some(name))
    };
    let protocols: Vec<_> = Protocol::ALL.into_iter().filter(is_named).collect();
    if protocols.is_empty() {
        return Err(format!("use one of {}", Protocol::ALL.map(Protocol::name).join(", ")));
    }
    Ok(Backend(protocols))
}

impl EngineFlags {
    pub fn engines(&self, model: Option<&str>) -> anyhow::Result<Engines> {
        Ok(Engines::new(Options {
            engines: self.engine.clone(),
            prefills: self.prefill.clone(),
            protocols: self.backend.clone().map(|backend| backend.0).unwrap_or_default(),
            ca: self.engine_ca.clone(),
            file: self.engine_file.clone(),
            model: model.map(str::to_owned),
        })?)
    }
}

/// An engine's own copy if one will send it, else what one names: a folder here, or a hub id.
pub async fn tokenizer_files(engines: &Connected) -> anyhow::Result<Files> {
    let fetch = async {
        let zip = tokio::time::timeout(ARCHIVE_TIMEOUT, engines.tokenizer_archive()).await??;
        let files = inferry_files::from_archive(&zip, &FILE_NAMES)?;
        let has_tokenizer = TOKENIZER_FILES.iter().any(|name| files.contains_key(*name));
        ensure!(has_tokenizer, "its archive has no {}", TOKENIZER_FILES[0]);
        Ok(files)
    };
    let refusal = match fetch.await {
        Ok(files) => return Ok(files),
        Err(error) => error,
    };
    let mut failure = anyhow!("it names none either");
    for source in engines.tokenizers() {
        match inferry_files::from_source(source, &FILE_NAMES).await {
            Ok(files) => return Ok(files),
            Err(error) => failure = error.into(),
        }
    }
    Err(failure
        .context(format!("set --tokenizer, since the engine did not send its own ({refusal})")))
}
