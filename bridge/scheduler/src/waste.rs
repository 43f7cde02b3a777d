//! What each flow's moves cost. A slot stands empty while a job moves to it, so where moves are
//! slow beside the calls, a flow's jobs stop moving for their age alone.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Flow;
use crate::slots::Slots;

/// Of a flow's calls at one worker.
const MAX_SHARE: f64 = 0.1;
/// The slot-seconds by which a burst of moves may go over that share.
const BURST: f64 = 0.25;
/// What a flow with no call here counts as, so that one that has gone is forgotten within a minute.
const LEAST_CALLS: f64 = 0.1;

/// The slot-seconds that each flow has lately left empty, beyond its allowance.
#[derive(Default)]
pub(crate) struct Waste(BTreeMap<Flow, f64>);

impl Waste {
    /// The slots have been as they are for this `time`.
    pub fn count(&mut self, slots: &Slots, time: Duration) {
        let time = time.as_secs_f64();
        for (&flow, &empty) in slots.awaited() {
            *self.0.entry(flow).or_default() += f64::from(empty) * time;
        }
        self.0.retain(|flow, waste| {
            let calls = slots.calls().get(flow).map_or(LEAST_CALLS, |&calls| f64::from(calls));
            *waste = (*waste - MAX_SHARE * calls * time).min(2.0 * BURST);
            *waste > 0.0
        });
    }

    pub fn is_too_high(&self, flow: Flow) -> bool {
        self.0.get(&flow).is_some_and(|&waste| waste > BURST)
    }
}
