//! State that components of one engine have in common, found by its type.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

/// A map from a type to one shared value of that type.
#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Vec<Arc<dyn Any + Send + Sync>>>>);

impl Shared {
    /// Returns the shared `T`. The first call creates it with `T::default()`.
    pub fn get<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut values = self.0.lock();
        if let Some(value) = values.iter().find_map(|value| value.clone().downcast().ok()) {
            return value;
        }
        let value = Arc::<T>::default();
        values.push(value.clone());
        value
    }
}
