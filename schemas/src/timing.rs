//! The times that workers and callers must agree on.

use std::time::Duration;

/// A worker sends a `ping` after this much silence.
pub const PING_AFTER: Duration = Duration::from_secs(1);
/// A caller that hears nothing for this long tries `replay`.
pub const MAX_SILENCE: Duration = Duration::from_secs(3);
/// The `lease_ms` that the client sets.
pub const LEASE: Duration = Duration::from_secs(5);
/// The client renews a lease at least this often.
pub const RENEW_EVERY: Duration = Duration::from_millis(1500);
/// A caller has this long to come back, from the first frame that nobody got. It is more than
/// [`MAX_SILENCE`], after which it would.
pub const ABSENCE: Duration = Duration::from_millis(3900);
/// How long a job's control subject works once the job has ended or moved.
pub const REPLAY_WINDOW: Duration = Duration::from_secs(10);
