//! Lists the suite's cases, so that each is named only where it is defined.
//!
//! Every `pub fn` at the top level of `suite/files.rs` goes into the constant `FILES`, and so on. A
//! case that lacks `pub`, or a constant that `suite/main.rs` leaves out, is reported as dead code.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=suite");
    let mut constants = String::new();
    for entry in fs::read_dir("suite")? {
        let path = entry?.path();
        let file_name = path.file_name().and_then(|name| name.to_str());
        let Some(module) = file_name.and_then(|name| name.strip_suffix(".rs")) else { continue };
        let source = fs::read_to_string(&path)?;
        let cases: Vec<_> = source
            .lines()
            .filter_map(|line| line.strip_prefix("pub fn ")?.split_once('('))
            .map(|(name, _)| {
                format!("Case {{ name: \"{module}::{name}\", run: {module}::{name} }}")
            })
            .collect();
        if !cases.is_empty() {
            let constant = module.to_uppercase();
            writeln!(constants, "const {constant}: &[Case] = &[{}];", cases.join(", "))?;
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("cases.rs"), constants)?)
}
