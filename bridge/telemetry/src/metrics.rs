//! A set of Prometheus metrics. Histograms have fixed buckets, so nothing grows between scrapes.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, Result, TextEncoder,
};

/// Buckets for a wait or a whole job.
pub const WAIT_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0,
    320.0, 640.0,
];
/// Buckets for one token.
pub const TOKEN_SECONDS: &[f64] = &[
    0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 10.0,
];

/// Bounds the values of a label that callers can invent.
pub struct Labels {
    most: usize,
    known: Mutex<HashSet<String>>,
}

impl Labels {
    pub const OTHER: &str = "other";

    pub fn new(most: usize) -> Self {
        Self { most, known: Mutex::default() }
    }

    /// The first so many values stand for themselves, and the rest are `other`.
    pub fn of<'a>(&self, value: &'a str) -> &'a str {
        let mut known = self.known.lock();
        let is_label =
            known.contains(value) || (known.len() < self.most && known.insert(value.to_owned()));
        if is_label { value } else { Self::OTHER }
    }
}

/// Makes metrics, whose names get the prefix `inferry_`, and writes them out.
#[derive(Default)]
pub struct Metrics {
    registry: Registry,
    labels: HashMap<String, String>,
}

impl Metrics {
    /// A set in which every metric has this label.
    pub fn labelled(name: &str, value: &str) -> Self {
        Self { labels: [(name.to_owned(), value.to_owned())].into(), ..Self::default() }
    }

    pub fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(IntCounter::with_opts(self.options(name, help)))
    }

    pub fn counters(&self, name: &str, labels: &[&str], help: &str) -> IntCounterVec {
        self.add(IntCounterVec::new(self.options(name, help), labels))
    }

    pub fn gauge(&self, name: &str, help: &str) -> IntGauge {
        self.add(IntGauge::with_opts(self.options(name, help)))
    }

    pub fn gauges(&self, name: &str, labels: &[&str], help: &str) -> IntGaugeVec {
        self.add(IntGaugeVec::new(self.options(name, help), labels))
    }

    pub fn histogram(&self, name: &str, buckets: &[f64], help: &str) -> Histogram {
        self.histograms(name, &[], buckets, help).with_label_values::<&str>(&[])
    }

    pub fn histograms(
        &self,
        name: &str,
        labels: &[&str],
        buckets: &[f64],
        help: &str,
    ) -> HistogramVec {
        let options = HistogramOpts::from(self.options(name, help)).buckets(buckets.to_vec());
        self.add(HistogramVec::new(options, labels))
    }

    /// In Prometheus' text format.
    pub fn text(&self) -> String {
        TextEncoder.encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    fn options(&self, name: &str, help: &str) -> Opts {
        Opts::new(name, help).namespace("inferry").const_labels(self.labels.clone())
    }

    #[expect(clippy::expect_used, reason = "only a name can be at fault, and all are literals")]
    fn add<M: Collector + Clone + 'static>(&self, metric: Result<M>) -> M {
        let added = metric.and_then(|it| self.registry.register(Box::new(it.clone())).map(|()| it));
        added.expect("a metric's name is valid and unique")
    }
}
