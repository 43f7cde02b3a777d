//! An engine's vector, in the form that its job asks for.

use inferry_schemas::{Embedding, EncodingFormat, Event, Vector};

#[derive(Clone, Copy)]
pub(crate) struct VectorForm {
    pub dimensions: Option<u32>,
    pub format: EncodingFormat,
}

impl VectorForm {
    pub fn event(self, index: u32, mut values: Vec<f32>) -> Event {
        if let Some(dimensions) = self.dimensions {
            values.truncate(dimensions as usize);
            let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            if length > 0.0 {
                values.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
            }
        }
        Event::Embedding(Embedding::new(index, Vector::new(values, self.format)))
    }
}
