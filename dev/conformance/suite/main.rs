//! One suite, written once, for every runtime. `HIPFILE_RUNTIME=hip|cuda|host` picks one, which
//! must then be there. Otherwise each runs if it is present, and is listed as ignored if not.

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

use support::Case;

const SUITE: &[&[Case]] = &[
    files::CASES,
    caching::CASES,
    bad_input::CASES,
    order::CASES,
    background::CASES,
    serving::CASES,
    model::CASES,
    copies::CASES,
    events::CASES,
    modules::CASES,
    cudarc_views::CASES,
    folders::CASES,
    foreign::CASES,
    neighbours::CASES,
    dropping::CASES,
    batches::CASES,
    tables::CASES,
    named_files::CASES,
    drafts::CASES,
    copy_kernel::CASES,
    direct::CASES,
    lending::CASES,
    safetensors::CASES,
    plans::CASES,
    saving::CASES,
    transactions::CASES,
    objects::CASES,
    object_faults::CASES,
    uploads::CASES,
    injection::CASES,
    system::CASES,
    sharing::CASES,
    lifetimes::CASES,
    soak::CASES,
];

fn main() -> std::process::ExitCode {
    support::harness::main(&SUITE.concat())
}
