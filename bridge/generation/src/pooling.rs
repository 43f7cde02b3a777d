/// Of two samples, as a share of their length. Rounding in 16 bits makes a tenth of this.
const MAX_DISTANCE: f32 = 0.1;
/// Enough to tell, and few enough for workers to send each other.
const SAMPLE_LENGTH: usize = 64;

/// How an engine that embeds makes its vectors. No engine says, so one vector stands for all.
#[derive(Clone, Debug, PartialEq)]
pub struct Pooling {
    /// The name of the protocol that gave the sample.
    pub protocol: &'static str,
    pub dimensions: usize,
    /// The start of that vector.
    pub sample: Vec<f32>,
}

impl Pooling {
    /// `vector` is that of an input which is the same for every engine.
    pub fn new(protocol: &'static str, vector: &[f32]) -> Self {
        let sample = vector.iter().copied().take(SAMPLE_LENGTH).collect();
        Self { protocol, dimensions: vector.len(), sample }
    }

    /// Whether its vectors may be compared with those of an engine that has shown these.
    pub fn is_like(&self, dimensions: usize, sample: &[f32]) -> bool {
        let gaps = self.sample.iter().zip(sample).map(|(own, other)| (own - other).powi(2));
        let length = self.sample.iter().chain(sample).map(|it| it.powi(2)).sum::<f32>() / 2.0;
        dimensions == self.dimensions && gaps.sum::<f32>() <= MAX_DISTANCE.powi(2) * length
    }
}
