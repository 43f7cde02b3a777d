//! Which servers a worker has now: those that its flags name, the addresses of each `dns://` name, and
//! the lines of a file.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tonic::transport::Endpoint;

use crate::adapters::{Role, Target};
use crate::member::Member;
use crate::{Options, SetupError, channel};

const DNS: &str = "dns://";
/// A file counts once two readings agree, since it may be caught half written.
const LOOK_EVERY: Duration = Duration::from_millis(1500);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_SERVERS: usize = 1024;
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(crate) type Members = Arc<[Arc<Member>]>;

/// What all servers' connections go by. It changes as the roster does.
#[derive(Default)]
pub(crate) struct Shared {
    /// PEM certificates to trust.
    ca: Option<Vec<u8>>,
    pub members: Vec<String>,
    /// Setting TLS up reads the system's certificates, which is too slow for each try of a server.
    endpoints: HashMap<String, Endpoint>,
}

impl Shared {
    pub fn endpoint(&mut self, url: &str) -> Result<&Endpoint, String> {
        Ok(match self.endpoints.entry(url.to_owned()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(channel::endpoint(url, self.ca.as_deref())?),
        })
    }

    fn trust(&mut self, path: &Path) -> Result<(), SetupError> {
        let pem = read(path)?;
        if self.ca.as_deref() != Some(pem.as_bytes()) {
            let is_usable = channel::endpoint("https://engine", Some(pem.as_bytes())).is_ok();
            if !is_usable || !pem.contains("END CERTIFICATE") {
                return Err(unusable(path, "--engine-ca holds no PEM certificate"));
            }
            (self.ca, self.endpoints) = (Some(pem.into()), HashMap::new());
        }
        Ok(())
    }
}

pub(crate) struct Roster {
    options: Options,
    shared: Arc<Mutex<Shared>>,
    pub members: Members,
    lines: Vec<String>,
    last_reading: Vec<String>,
    /// A name keeps its addresses while the resolver fails.
    addresses: HashMap<String, Vec<String>>,
    complaints: Vec<String>,
}

impl Roster {
    /// Reads the files, and looks no name up yet.
    pub fn new(options: Options) -> Result<Self, SetupError> {
        let mut shared = Shared::default();
        options.ca.iter().try_for_each(|path| shared.trust(path))?;
        for url in options.engines.iter().chain(&options.prefills) {
            check(url, shared.ca.as_deref())?;
        }
        let lines = options.file.as_deref().map(read_lines).transpose()?.unwrap_or_default();
        let shared = Arc::new(Mutex::new(shared));
        let (members, addresses, complaints) = Default::default();
        let last_reading = lines.clone();
        let mut roster =
            Self { options, shared, members, lines, last_reading, addresses, complaints };
        roster.enrol();
        Ok(roster)
    }

    /// The roles that one answer takes, with decode last.
    pub fn roles(&self) -> &'static [Role] {
        if self.options.prefills.is_empty() {
            &[Role::Whole]
        } else {
            &[Role::Prefill, Role::Decode]
        }
    }

    /// Resolves once the members are others.
    pub async fn change(&mut self) {
        loop {
            sleep(LOOK_EVERY).await;
            if self.look().await {
                return;
            }
        }
    }

    /// Returns whether the members are others now.
    pub async fn look(&mut self) -> bool {
        let mut complaints = Vec::new();
        let trust = |path: &PathBuf| self.shared.lock().trust(path);
        if let Some(Err(error)) = self.options.ca.as_ref().map(trust) {
            complaints.push(format!("kept the old certificates: {error}"));
        }
        match self.options.file.as_deref().map(read_lines) {
            Some(Ok(lines)) if lines == self.last_reading => self.lines = lines,
            Some(Ok(lines)) => self.last_reading = lines,
            Some(Err(error)) => complaints.push(format!("kept the old engines: {error}")),
            None => {}
        }
        let names =
            Vec::from_iter(self.named().filter_map(|(url, _)| dns_name(url)).map(str::to_owned));
        self.addresses.retain(|name, _| names.contains(name));
        let found = futures_util::future::join_all(names.iter().map(|name| look_up(name))).await;
        for (name, found) in names.into_iter().zip(found) {
            match found {
                Ok(urls) => drop(self.addresses.insert(name, urls)),
                Err(error) => {
                    complaints.push(format!("can't look up {name}: {error}"));
                    // As for a headless Service with no pod. Only its words tell that from a failure.
                    if ["not known", "No address", "does not resolve"]
                        .iter()
                        .any(|it| error.to_string().contains(it))
                    {
                        self.addresses.remove(&name);
                    }
                }
            }
        }
        complaints
            .iter()
            .filter(|it| !self.complaints.contains(it))
            .for_each(|it| tracing::warn!("{it}"));
        self.complaints = complaints;
        self.enrol()
    }

    fn named(&self) -> impl Iterator<Item = (&str, Role)> {
        let role = *self.roles().last().unwrap_or(&Role::Whole);
        let engines = self.options.engines.iter().chain(&self.lines).map(move |url| (&**url, role));
        engines.chain(self.options.prefills.iter().map(|url| (&**url, Role::Prefill)))
    }

    fn enrol(&mut self) -> bool {
        let mut members: Vec<Arc<Member>> = Vec::new();
        for (named, role) in self.named() {
            let own = [named.to_owned()];
            let found =
                dns_name(named).map(|name| self.addresses.get(name).map_or(&[][..], |it| it));
            for url in found.unwrap_or(&own).iter().take(MAX_SERVERS - members.len()) {
                let is_it = |member: &&Arc<Member>| member.url == *url && member.role == role;
                if !members.iter().any(|member| is_it(&member)) {
                    members.extend(
                        self.members.iter().find(is_it).cloned().or_else(|| self.member(url, role)),
                    );
                }
            }
        }
        if members.iter().map(Arc::as_ptr).eq(self.members.iter().map(Arc::as_ptr)) {
            return false;
        }
        let urls = members.iter().map(|member| member.url.clone()).collect();
        let mut shared = self.shared.lock();
        (shared.members, shared.endpoints) = (urls, HashMap::new());
        self.members = members.into();
        true
    }

    fn member(&self, url: &str, role: Role) -> Option<Arc<Member>> {
        let (model, shared) = (self.options.model.clone(), Arc::clone(&self.shared));
        Some(Arc::new(Member::new(url, role, Target { uri: url.parse().ok()?, model, shared })))
    }
}

fn dns_name(url: &str) -> Option<&str> {
    Some(url.strip_prefix(DNS)?.trim_matches('/'))
}

async fn look_up(name: &str) -> std::io::Result<Vec<String>> {
    let mut addresses =
        Vec::from_iter(timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(name)).await??);
    addresses.sort_unstable();
    Ok(addresses.iter().map(|address| format!("http://{address}")).collect())
}

fn check(url: &str, ca: Option<&[u8]>) -> Result<(), SetupError> {
    let outcome = match dns_name(url) {
        None => channel::endpoint(url, ca).map(drop),
        Some(name) => match channel::endpoint(&format!("http://{name}"), None) {
            Ok(endpoint) if endpoint.uri().port().is_some() => Ok(()),
            _ => Err("a name to look up must look like dns://HOST:PORT".to_owned()),
        },
    };
    // What comes before an `@` may be a password.
    outcome.map_err(|problem| SetupError {
        url: url.rsplit('@').next().unwrap_or_default().to_owned(),
        problem,
    })
}

fn read(path: &Path) -> Result<String, SetupError> {
    let mut text = String::new();
    let read = std::fs::File::open(path)
        .and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    match read {
        Ok(bytes) if bytes as u64 > MAX_FILE_BYTES => Err(unusable(path, "it is over 1 MiB")),
        Ok(_) => Ok(text),
        Err(error) => Err(unusable(path, error)),
    }
}

fn read_lines(path: &Path) -> Result<Vec<String>, SetupError> {
    let (text, mut urls) = (read(path)?.replace("\r\n", "\n"), Vec::new());
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\n', '\r'])) {
        let url = line.split('#').next().unwrap_or_default().trim();
        // Setting TLS up is slow, and adds nothing to this check.
        if !url.is_empty() {
            let plain = url.replacen("https://", "http://", 1);
            check(&plain, None)
                .map_err(|it| unusable(path, format_args!("line {number}: {}", it.problem)))?;
            urls.push(url.to_owned());
        }
    }
    match urls.len() {
        ..=MAX_SERVERS => Ok(urls),
        _ => Err(unusable(path, format_args!("it may name {MAX_SERVERS} engines at most"))),
    }
}

fn unusable(path: &Path, problem: impl ToString) -> SetupError {
    SetupError { url: format!("file {path:?}"), problem: problem.to_string() }
}
