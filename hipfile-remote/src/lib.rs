//! Object storage and HTTP as a store for `hipfile`.
