//! What the rest of this crate needs of object storage. Without the `remote` feature each call
//! refuses, so that a URL is never taken for a local path.
#![cfg_attr(not(feature = "safetensors"), allow(dead_code, unused_imports))]

use std::sync::Arc;

use hipfile_core::store::Store;

pub(crate) use self::calls::{Stamp, Upload, folders, join, names, open, remove, sibling};

/// An object that has just been opened.
pub(crate) struct Opened {
    pub(crate) store: Arc<dyn Store>,
    /// Its first bytes, up to the count that was asked for.
    pub(crate) start: Vec<u8>,
}

#[cfg(feature = "remote")]
mod calls {
    use std::path::Path;
    use std::sync::Arc;

    use hipfile_core::store::Store;
    use hipfile_remote::{Depth, Object};
    pub(crate) use hipfile_remote::{Stamp, join, remove, sibling};

    use super::Opened;
    use crate::Result;

    pub(crate) fn open(url: &Path, start_len: usize) -> Result<Opened> {
        Object::open(url, start_len).map(|(store, start)| Opened { store, start })
    }

    /// The names of the objects right under `prefix`, in order.
    pub(crate) fn names(prefix: &Path) -> Result<Vec<String>> {
        let listed = hipfile_remote::list(prefix, Depth::Top)?;
        Ok(listed.objects.into_iter().map(|object| object.name).collect())
    }

    /// The same of the folders.
    pub(crate) fn folders(prefix: &Path) -> Result<Vec<String>> {
        Ok(hipfile_remote::list(prefix, Depth::Top)?.folders.into_iter().collect())
    }

    /// Aborts its upload when it is dropped, unless that has been committed.
    #[derive(Debug)]
    pub(crate) struct Upload(Arc<hipfile_remote::Upload>);

    impl Upload {
        pub(crate) fn new(url: &Path, expected_len: u64) -> Result<Self> {
            hipfile_remote::Upload::new(url, expected_len).map(Self)
        }

        pub(crate) fn store(&self) -> Arc<dyn Store> {
            Arc::clone(&self.0) as _
        }

        pub(crate) fn commit(self) -> Result<()> {
            self.0.commit()
        }
    }

    impl Drop for Upload {
        fn drop(&mut self) {
            self.0.abort();
        }
    }
}

#[cfg(not(feature = "remote"))]
mod calls {
    use std::path::{Path, PathBuf};
    use std::sync::Arc;

    use hipfile_core::base::error;
    use hipfile_core::store::Store;

    use super::Opened;
    use crate::Result;

    fn refuse<T>() -> Result<T> {
        Err(error::invalid("path", "it is a URL, which needs hipfile's `remote` feature"))
    }

    pub(crate) fn open(_: &Path, _: usize) -> Result<Opened> {
        refuse()
    }

    pub(crate) fn names(_: &Path) -> Result<Vec<String>> {
        refuse()
    }

    pub(crate) fn folders(_: &Path) -> Result<Vec<String>> {
        refuse()
    }

    pub(crate) fn join(_: &Path, _: &str) -> Result<PathBuf> {
        refuse()
    }

    pub(crate) fn sibling(_: &Path, _: &str) -> Result<PathBuf> {
        refuse()
    }

    pub(crate) fn remove(_: &[PathBuf]) -> Result<()> {
        refuse()
    }

    pub(crate) enum Stamp {}

    impl Stamp {
        pub(crate) fn absent(_: &Path) -> Result<Self> {
            refuse()
        }

        pub(crate) fn take(_: &Path) -> Result<Self> {
            refuse()
        }

        pub(crate) fn replace(self, _: Vec<u8>) -> Result<()> {
            match self {}
        }
    }

    #[derive(Debug)]
    pub(crate) enum Upload {}

    impl Upload {
        pub(crate) fn new(_: &Path, _: u64) -> Result<Self> {
            refuse()
        }

        pub(crate) fn store(&self) -> Arc<dyn Store> {
            match *self {}
        }

        pub(crate) fn commit(self) -> Result<()> {
            match self {}
        }
    }
}
