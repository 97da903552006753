//! The command line, and what all commands share.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anyhow::Result;
use clap::{Parser, Subcommand};
use hipfile::{Device, DeviceBuilder, Runtime};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::checkpoints::{deltas, export, inspect, verify};
use crate::cp::packing::{self, Form};
use crate::{bench, check, cp, describe};

/// Direct transfers take a multiple of this on any file system.
pub(crate) const DIRECT_BLOCK: usize = 64 << 10;

/// Moves bytes between files and GPU memory
#[derive(Parser)]
#[command(name = "hipfile", version)]
struct Cli {
    /// The GPU's index. HIPFILE_RUNTIME=hip|cuda|host chooses the runtime
    #[arg(long, global = true, default_value_t = 0, value_name = "INDEX")]
    device: usize,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the runtimes and the file system, try round trips, and say which path they took
    Check(check::Args),
    /// Copy files, folders or objects through device memory. Each file is replaced whole or not at all
    Cp(cp::Args),
    /// Check a checkpoint's structure and checksums. It fails if anything is damaged
    Verify(verify::Args),
    /// List a checkpoint's files and tensors
    Inspect(inspect::Args),
    /// Make a plain model out of a checkpoint of any number of ranks
    Export(export::Args),
    /// Make a copy whose models are packed: smaller and faster to load, but only by hipfile
    Pack(packing::Args),
    /// Make a copy whose models are plain again, byte for byte
    Unpack(packing::Args),
    /// Write the delta that turns one model's tensors into another's
    Diff(deltas::DiffArgs),
    /// Write the tensors that deltas make of a model, as one file
    Patch(deltas::PatchArgs),
    /// Measure the workloads beside this machine's own link and disk limits
    Bench(bench::Args),
}

/// Opens the GPU, or the host device with a word to the user.
pub(crate) fn open(index: usize) -> Result<Device> {
    open_with(Device::builder().index(index))
}

/// Like [`open`], with other than the default settings.
pub(crate) fn open_with(builder: DeviceBuilder) -> Result<Device> {
    let device = builder.allow_host(true).open()?;
    if device.runtime() == Runtime::Host {
        tell("no GPU in use; running on the host device");
    }
    Ok(device)
}

/// Writes a line to standard error. If that fails, there is nowhere left to say so.
pub(crate) fn tell(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "hipfile: {message}");
}

/// A bar for this many bytes. It draws nothing unless standard error is a terminal.
pub(crate) fn progress_bar(bytes: u64) -> ProgressBar {
    const TEMPLATE: &str = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Writes a report to standard output.
pub(crate) fn print(report: &(impl Display + Serialize), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    print_text(&text)
}

/// Writes to standard output. A reader that has left, as `head` does, is no error.
pub(crate) fn print_text(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Redacts the command line's URLs in a message of clap's, which repeats what it cannot use.
fn without_secrets(message: String, arguments: &[OsString]) -> String {
    arguments.iter().fold(message, |message, argument| {
        let redacted = hipfile::remote::redact(argument);
        message.replace(&*argument.to_string_lossy(), &redacted.to_string_lossy())
    })
}

/// Runs the tool, and gives its exit status. The first argument is the program's name.
pub fn run(arguments: &[OsString]) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error)
            if error.use_stderr()
                && error.kind()
                    != clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            let message = without_secrets(error.to_string(), arguments);
            let words: Vec<_> = message
                .split("\n\n")
                .next()
                .unwrap_or_default()
                .split_whitespace()
                .skip(1)
                .collect();
            tell(format_args!("{} (see --help)", words.join(" ")));
            return 2;
        }
        Err(help) => help.exit(),
    };
    let result = match cli.command {
        Command::Check(args) => check::run(cli.device, &args),
        Command::Cp(args) => cp::run(cli.device, &args),
        Command::Verify(args) => verify::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Pack(args) => packing::run(&args, Form::Packed),
        Command::Unpack(args) => packing::run(&args, Form::Plain),
        Command::Diff(args) => deltas::diff(&args),
        Command::Patch(args) => deltas::patch(&args),
        Command::Bench(args) => bench::run(cli.device, &args),
    };
    match result {
        Ok(()) => 0,
        Err(error) => {
            tell(describe(&error));
            1
        }
    }
}
