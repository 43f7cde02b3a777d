use std::time::Duration;

use anyhow::Context;

/// The unit of CPU times in `/proc`.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// What a process has used since it started.
pub struct Usage {
    /// User and system time, of all threads.
    pub cpu: Duration,
    pub peak_mib: f64,
}

impl Usage {
    pub fn of(process: u32) -> anyhow::Result<Self> {
        let read = |name| std::fs::read_to_string(format!("/proc/{process}/{name}"));
        let (stat, status) = (read("stat")?, read("status")?);
        // utime and stime are fields 14 and 15. Field 2, the name, may hold spaces.
        let after_name = stat.rsplit_once(") ").context("/proc's stat has no name")?.1;
        let ticks = after_name.split(' ').skip(11).take(2).map(str::parse::<u32>);
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(Self {
            cpu: CLOCK_TICK * ticks.sum::<Result<u32, _>>()?,
            peak_mib: peak.context("the process has ended")?.trim().parse::<f64>()? / 1024.0,
        })
    }

    pub fn total(parts: &[(&str, Self)]) -> Self {
        Self {
            cpu: parts.iter().map(|(_, part)| part.cpu).sum(),
            peak_mib: parts.iter().map(|(_, part)| part.peak_mib).sum(),
        }
    }
}
