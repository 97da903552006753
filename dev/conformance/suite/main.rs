//! One suite, written once, for every runtime. `HIPFILE_RUNTIME=hip|cuda|host` picks one, which
//! must then be there. Otherwise each runs if it is present, and is listed as ignored if not.
//! `HIPFILE_TEST_ALL=1` runs each case on each target, whatever its scope.

mod background;
mod bad_input;
mod batches;
mod caching;
mod copies;
mod copy_kernel;
mod cudarc_views;
mod direct;
mod drafts;
mod dropping;
mod events;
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
mod plans;
mod safetensors;
mod saving;
mod serving;
mod sharing;
mod soak;
mod support;
mod system;
mod tables;
mod transactions;
mod uploads;

use support::{Case, Scope};

const SUITE: &[(&[Case], Scope)] = &[
    (files::CASES, Scope::DirectPath),
    (caching::CASES, Scope::Driver),
    (bad_input::CASES, Scope::Driver),
    (order::CASES, Scope::Queues),
    (background::CASES, Scope::Queues),
    (serving::CASES, Scope::Queues),
    (model::CASES, Scope::Queues),
    (copies::CASES, Scope::Queues),
    (events::CASES, Scope::Queues),
    (modules::CASES, Scope::Driver),
    (cudarc_views::CASES, Scope::Driver),
    (folders::CASES, Scope::Host),
    (foreign::CASES, Scope::Driver),
    (neighbours::CASES, Scope::Queues),
    (dropping::CASES, Scope::Queues),
    (batches::CASES, Scope::Driver),
    (tables::CASES, Scope::Driver),
    (named_files::CASES, Scope::Driver),
    (drafts::CASES, Scope::Driver),
    (copy_kernel::CASES, Scope::Driver),
    (direct::CASES, Scope::DirectPath),
    (lending::CASES, Scope::Driver),
    (safetensors::CASES, Scope::Driver),
    (plans::CASES, Scope::Driver),
    (saving::CASES, Scope::Driver),
    (transactions::CASES, Scope::Host),
    (objects::CASES, Scope::Driver),
    (object_faults::CASES, Scope::Host),
    (uploads::CASES, Scope::Host),
    (injection::CASES, Scope::Driver),
    (system::CASES, Scope::Driver),
    (sharing::CASES, Scope::Host),
    (lifetimes::CASES, Scope::Queues),
    (soak::CASES, Scope::Queues),
];

fn main() -> std::process::ExitCode {
    support::harness::main(SUITE)
}
