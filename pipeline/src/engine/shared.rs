//! State that components of one engine have in common, found by its type.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

/// One value of each type that is asked for.
#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Vec<Arc<dyn Any + Send + Sync>>>>);

impl Shared {
    /// The engine's `T`, which the first caller makes.
    pub fn get<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut values = self.0.lock();
        values.iter().find_map(|value| value.clone().downcast().ok()).unwrap_or_else(|| {
            let value = Arc::<T>::default();
            values.push(value.clone());
            value
        })
    }
}
