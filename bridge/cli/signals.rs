use tokio::signal::unix::{Signal, SignalKind, signal};

/// The exit status of a program that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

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
