//! The `hipfile` tool. The wheel runs the same one.

fn main() -> std::process::ExitCode {
    hipfile_cli::run(&std::env::args_os().collect::<Vec<_>>()).into()
}
