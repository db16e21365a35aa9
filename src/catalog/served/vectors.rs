//! The embeddings of one server's tools.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

/// Only a vector's direction matters, and one byte for each dimension keeps that well enough.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Vector {
    components: Box<[i8]>,
    length: f32,
}

impl Vector {
    pub fn new(components: &[f32]) -> Self {
        let sizes = components.iter().map(|component| component.abs());
        let scale = f32::from(i8::MAX) / sizes.fold(f32::MIN_POSITIVE, f32::max);
        let rounded = components
            .iter()
            .map(|component| (component * scale).round() as i8);
        Self::of_bytes(rounded.collect())
    }

    fn of_bytes(components: Box<[i8]>) -> Self {
        let length = (dot_product(&components, &components) as f32).sqrt();
        Self {
            components,
            length: length.max(1.0),
        }
    }

    pub fn dimensions(&self) -> usize {
        self.components.len()
    }

    /// The cosine of the angle between the two.
    pub fn similarity(&self, other: &Self) -> f32 {
        dot_product(&self.components, &other.components) as f32 / (self.length * other.length)
    }
}

fn dot_product(one: &[i8], other: &[i8]) -> i32 {
    let products = one
        .iter()
        .zip(other)
        .map(|(a, b)| i32::from(*a) * i32::from(*b));
    products.fold(0, i32::wrapping_add)
}

impl From<Vector> for String {
    fn from(vector: Vector) -> Self {
        let bytes = vector
            .components
            .iter()
            .map(|component| component.cast_unsigned());
        BASE64_STANDARD.encode(bytes.collect::<Vec<_>>())
    }
}

impl TryFrom<String> for Vector {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text)?;
        Ok(Self::of_bytes(
            bytes.into_iter().map(u8::cast_signed).collect(),
        ))
    }
}

/// By each tool's own name.
pub type ToolVectors = HashMap<String, Vector>;

/// Holds the latest attempt to embed a server's tools.
#[derive(Clone, Default)]
pub struct VectorSlot(pub Arc<Mutex<Option<Attempt>>>);

#[derive(Clone)]
pub struct Attempt {
    /// Names the model. Vectors of two models can't be compared.
    pub model: String,
    pub began: Instant,
    /// Set when the attempt has ended. If it has failed, some tools are missing.
    pub vectors: watch::Receiver<Option<Arc<ToolVectors>>>,
}
