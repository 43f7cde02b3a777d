//! `--policy`, its reload, and the `key` command.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use inferry_schemas::Tenant;
use inferry_tenants::{CurrentPolicy, KeyHash, Policy};

use crate::signals::on_hangup;
use crate::terminal;

#[derive(clap::Args)]
pub struct PolicyFlag {
    /// A TOML file of the tenants' weights, limits and keys. SIGHUP reads it again
    #[arg(long, env = "INFERRY_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The tenant that the key is for
    tenant: Tenant,
}

impl PolicyFlag {
    pub fn read(&self) -> anyhow::Result<Policy> {
        read(self.policy.as_deref())
    }

    /// From now on, SIGHUP no longer ends the process.
    pub fn watch(&self) -> anyhow::Result<CurrentPolicy> {
        let ((current, sender), path) = (CurrentPolicy::new(self.read()?), self.policy.clone());
        on_hangup("policy", move || {
            let (path, sender) = (path.clone(), sender.clone());
            async move {
                let policy = tokio::task::spawn_blocking(move || read(path.as_deref())).await??;
                let digest = policy.digest();
                sender.send_replace(policy.into());
                tracing::info!(policy = digest, "reloaded the policy");
                Ok(())
            }
        })?;
        Ok(current)
    }
}

fn read(path: Option<&Path>) -> anyhow::Result<Policy> {
    let Some(path) = path else { return Ok(Policy::default()) };
    Policy::read(path).with_context(|| format!("--policy {path:?}"))
}

/// The first line is the key, and the rest is for the policy.
pub fn key(args: &KeyArgs) -> anyhow::Result<ExitCode> {
    let key = format!("sk-{}", hex::encode(rand::random::<[u8; 24]>()));
    let (name, hash) = (args.tenant.as_str(), KeyHash::of(&key));
    let is_bare = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    // A JSON string with no control characters is a TOML string too.
    let name = if is_bare { name.to_owned() } else { serde_json::to_string(name)? };
    terminal::print(&format!("{key}\n"))?;

    terminal::print(&format!("[tenants.{name}]\nkey_sha256 = [\"{hash}\"]\n"))?;
    terminal::note("The first line is the key, which is kept nowhere. The rest is for the policy.");
    Ok(ExitCode::SUCCESS)
}
