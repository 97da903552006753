//! One suite, written once, for every runtime. `HIPFILE_RUNTIME=hip|cuda|host` picks one, which
//! must then be there. Otherwise each runs if it is present, and is listed as ignored if not.

mod background;
mod bad_input;
mod batches;
mod copies;
mod events;
mod files;
mod foreign;
#[path = "../../../examples/kernels/mod.rs"]
mod kernels;
mod model;
mod modules;
mod order;
mod support;

use support::Case;

const SUITE: &[&[Case]] = &[
    files::CASES,
    bad_input::CASES,
    order::CASES,
    background::CASES,
    model::CASES,
    copies::CASES,
    events::CASES,
    modules::CASES,
    foreign::CASES,
    batches::CASES,
];

fn main() -> std::process::ExitCode {
    support::harness::main(&SUITE.concat())
}
