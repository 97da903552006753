//! A test double with the C ABI of `libamdhip64`, of HSA's two storage calls, and of cuFile. Link
//! it under those libraries' names in a folder on `LD_LIBRARY_PATH`.
//!
//! It has four devices, each a host device with a driver's limits. Its device addresses fault if
//! the CPU touches them. A call that would crash a real runtime, or that an early driver would
//! refuse, ends the process with a message.
//!
//! It plays HIP 7, with the faults that the real one cannot be made to show, and needs no download. A
//! free holds each busy stream's lock, errors stay until they are read, and calls end graph captures
//! where HIP's do.
//!
//! `HIP_DOUBLE` is a list of words, separated by commas:
//!
//! | Word | Effect |
//! |---|---|
//! | `no-hip-ais` | `hipGetProcAddress` does not find the storage calls |
//! | `stock-kernel` | They fail with `ENOTTY`, and leave garbage in their outputs |
//! | `ais-takes-mappings` | They take mapped and pool memory too, one mapping to a call |
//! | `caches` | Kernels that could read stale cache lines are counted |
//! | `midway` | Each moves half of its bytes, and the next call is refused |
//! | `no-wait-value` | Stream memory operations are refused |
//! | `unknown-gpu` | No bundle has code for the GPU |
//! | `broken-copy` | The copy kernel leaves out the last byte of each range |
//! | `broken-checksum` | The checksum kernel leaves out its last block |
//! | `broken-cast` | So does the cast kernel |
//! | `broken-tiles` | So do the kernels that pack and unpack |
//! | `rocm5` | The version is 5.7 |
//!
//! [`hip_double_fail`] scripts more failures while a test runs.
#![allow(unsafe_code, missing_docs, non_snake_case, clippy::missing_safety_doc)]

mod built_kernels;
mod caches;
mod copy_kernel;
mod hip;
mod mappings;
mod storage;
mod streams;

pub use self::storage::hip_double_fail;

/// Set in every device address. No user-space mapping has it.
const TAG: usize = 1 << 54;

fn plays(word: &str) -> bool {
    static WORDS: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| std::env::var("HIP_DOUBLE").unwrap_or_default());
    WORDS.split(',').any(|given| given == word)
}

/// Ends the process unless the caller has kept a rule.
fn require(kept: bool, rule: &str) {
    if !kept {
        eprintln!("HIP double: the caller broke a rule: {rule}");
        std::process::abort();
    }
}
