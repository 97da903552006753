//! One suite, written once, for every runtime. `HIPFILE_RUNTIME=hip|cuda|host` picks one, which
//! must then be there. Otherwise each runs if it is present, and is listed as ignored if not.
//! `HIPFILE_TEST_ALL=1` runs each case on each target, whatever its scope.
// A case is a `pub fn` of one of these modules, which is how `build.rs` finds it.
#![allow(unreachable_pub)]

mod background;
mod bad_input;
mod batches;
mod caching;
mod casts;
mod checksums;
mod copies;
mod copy_kernel;
mod cudarc_views;
mod deltas;
mod direct;
mod drafts;
mod dropping;
mod events;
mod feeds;
mod files;
mod folders;
mod foreign;
mod injection;
#[path = "../../../examples/kernels/mod.rs"]
mod kernels;
mod lending;
mod lifetimes;
mod model;
mod modules;
mod named_files;
mod neighbours;
mod object_faults;
mod objects;
mod order;
mod packing;
mod plans;
mod runs;
mod safetensors;
mod saving;
mod services;
mod serving;
mod sharing;
mod soak;
mod support;
mod swapping;
mod system;
mod tables;
mod transactions;
mod uploads;

use support::{Case, Scope};

include!(concat!(env!("OUT_DIR"), "/cases.rs"));

const SUITE: &[(&[Case], Scope)] = &[
    (FILES, Scope::DirectPath),
    (CACHING, Scope::Driver),
    (BAD_INPUT, Scope::Driver),
    (ORDER, Scope::Queues),
    (BACKGROUND, Scope::Queues),
    (SERVING, Scope::Queues),
    (MODEL, Scope::Queues),
    (COPIES, Scope::Queues),
    (EVENTS, Scope::Queues),
    (MODULES, Scope::Driver),
    (CUDARC_VIEWS, Scope::Driver),
    (FOLDERS, Scope::Host),
    (FOREIGN, Scope::Driver),
    (NEIGHBOURS, Scope::Queues),
    (DROPPING, Scope::Queues),
    (BATCHES, Scope::Driver),
    (SWAPPING, Scope::Driver),
    (TABLES, Scope::Driver),
    (NAMED_FILES, Scope::Driver),
    (DRAFTS, Scope::Driver),
    (COPY_KERNEL, Scope::Driver),
    (DIRECT, Scope::DirectPath),
    (LENDING, Scope::Driver),
    (SAFETENSORS, Scope::Driver),
    (PLANS, Scope::Driver),
    (CHECKSUMS, Scope::Queues),
    (CASTS, Scope::Driver),
    (PACKING, Scope::Driver),
    (DELTAS, Scope::Driver),
    (FEEDS, Scope::Host),
    (SAVING, Scope::Driver),
    (TRANSACTIONS, Scope::Host),
    (RUNS, Scope::Host),
    (OBJECTS, Scope::Driver),
    (OBJECT_FAULTS, Scope::Host),
    (UPLOADS, Scope::Host),
    (SERVICES, Scope::Host),
    (INJECTION, Scope::Driver),
    (SYSTEM, Scope::Driver),
    (SHARING, Scope::Host),
    (LIFETIMES, Scope::Queues),
    (SOAK, Scope::Queues),
];

fn main() -> std::process::ExitCode {
    support::harness::main(SUITE)
}
