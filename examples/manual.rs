//! Lets `cargo test` run the manual's examples.

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../docs/operating.md")]
struct Operating;

#[cfg(doctest)]
#[doc = include_str!("../docs/remote.md")]
struct Remote;
