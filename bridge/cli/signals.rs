use tokio::signal::unix::{Signal, SignalKind, signal};

/// The exit status of a program that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

/// Calls `reload` at each SIGHUP, which then no longer ends the process. If that fails, `what` stays.
pub fn on_hangup<F>(
    what: &'static str,
    reload: impl Fn() -> F + Send + 'static,
) -> std::io::Result<()>
where
    F: Future<Output = anyhow::Result<()>> + Send,
{
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            if let Err(error) = reload().await {
                tracing::error!(cause = format!("{error:#}"), "kept the old {what}");
            }
        }
    });
    Ok(())
}

/// Ctrl-C and SIGTERM. Once this exists, they no longer end the process by themselves.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
