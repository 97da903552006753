//! Values that higher layers keep with a file, and that are dropped with it.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Debug)]
struct Attachment {
    owner: u64,
    value: Arc<dyn Any + Send + Sync>,
}

#[derive(Debug, Default)]
pub(crate) struct Attachments(Mutex<Vec<Attachment>>);

impl Attachments {
    /// The value of this type that `owner` keeps here. It starts as the type's default.
    pub(crate) fn get<T: Any + Default + Send + Sync>(&self, owner: u64) -> Arc<T> {
        let mut attachments = self.0.lock();
        let mut owned = attachments.iter().filter(|attachment| attachment.owner == owner);
        let found = owned.find_map(|attachment| Arc::clone(&attachment.value).downcast().ok());
        found.unwrap_or_else(|| {
            let value = Arc::new(T::default());
            attachments.push(Attachment { owner, value: value.clone() });
            value
        })
    }
}
