//! From a request to pieces.

pub mod pieces;
pub mod request;
pub mod score;
