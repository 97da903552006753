//! Running the suite through the HIP runtime on the test double, which the ordinary loader finds.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::path::Path;
use std::process::Command;

use libtest_mimic::Failed;

use super::Outcome;

const HIP: &str = "libamdhip64.so.7";

/// The suite, under one behaviour of the double.
pub(crate) struct Suite {
    pub(crate) name: &'static str,
    words: &'static str,
    libraries: &'static [&'static str],
}

pub(crate) const SUITES: [Suite; 3] = [
    Suite { name: "ais_through_hip", words: "ais,thorough", libraries: &[HIP, "libcufile.so.0"] },
    Suite {
        name: "ais_through_hsa_and_waits_by_callback",
        words: "ais,no-hip-ais,no-wait-value,ais-takes-mappings",
        libraries: &[HIP, "libhsa-runtime64.so.1"],
    },
    Suite { name: "ais_failing_midway", words: "midway", libraries: &[HIP] },
];

/// Makes `command` find the double under these names, in `folder`.
pub(crate) fn install(
    command: &mut Command,
    folder: &Path,
    libraries: &[&str],
    words: &str,
) -> Outcome {
    let built = std::env::current_exe()?.with_file_name("libhipfile_hip_double.so");
    anyhow::ensure!(built.exists(), "{built:?} has not been built");
    libraries.iter().try_for_each(|name| std::os::unix::fs::symlink(&built, folder.join(name)))?;
    command.env("LD_LIBRARY_PATH", folder).env("HIP_DOUBLE", words).env("HIPFILE_RUNTIME", "hip");
    // This machine's own topology, if it has one, is not the double's.
    command.env("HSA_MODEL_TOPOLOGY", folder);
    // The double's direct path works on any file system.
    command.env("HIPFILE_UNSUPPORTED_FILE_SYSTEMS", "true");
    Ok(())
}

impl Suite {
    pub(crate) fn run(&self) -> Result<(), Failed> {
        let (folder, mut command) = (tempfile::tempdir()?, Command::new(std::env::current_exe()?));
        install(&mut command, folder.path(), self.libraries, self.words)?;
        let output = command.output()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let telling: Vec<_> = text.lines().filter(|line| !line.ends_with("... ok")).collect();
        if !output.status.success() {
            return Err(format!("{}\n{}", output.status, telling.join("\n")).into());
        }
        let is_summary = |line: &&str| line.starts_with("test result");
        let summary = telling.into_iter().find(is_summary);
        let summary = summary.filter(|it| !it.contains(" 0 passed")).ok_or("it ran no tests")?;
        eprintln!("double::{}: {summary}", self.name);
        Ok(())
    }
}

pub(crate) fn is_loaded() -> bool {
    std::env::var_os("HIP_DOUBLE").is_some()
}

/// Whether the double was given this word. It ignores those that only the suite reads: `ais` says
/// that the direct path works, and `thorough` that the slowest cases run.
pub(crate) fn plays(word: &str) -> bool {
    std::env::var("HIP_DOUBLE").is_ok_and(|words| words.split(',').any(|given| given == word))
}

/// Calls one of the double's functions that take and return up to three integers.
pub(crate) fn call(name: &CStr, [a, b, c]: [usize; 3]) -> u32 {
    // SAFETY: the double is loaded, and its callers here pass what the function takes. Integer
    // arguments that it does not take are only registers that it ignores.
    unsafe {
        let library =
            libc::dlopen(c"libamdhip64.so.7".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let function: Option<extern "C" fn(usize, usize, usize) -> u32> =
            std::mem::transmute(libc::dlsym(library, name.as_ptr()));
        function.expect("the double has it")(a, b, c)
    }
}

/// Makes `count` direct transfers fail with `errno`, once `after` more have worked.
pub(crate) fn fail(after: usize, count: u32, errno: i32) {
    call(c"hip_double_fail", [after, count as usize, errno as usize]);
}
