//! Has a C compiler check the checked-in bindings against AMD's headers: each signature, each
//! layout, and each constant that our code names.

use std::fmt::Write;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::headers;

/// What our code states in numbers, because bindgen cannot give it or the two vendors share it.
const BY_HAND: &str = r#"
_Static_assert(hipErrorInvalidValue == 1 && hipErrorOutOfMemory == 2 && hipErrorNotFound == 500, "");
_Static_assert(hipErrorNotReady == 600 && hipErrorNotSupported == 801, "");
_Static_assert(hipErrorStreamCaptureImplicit == 906, "");
_Static_assert(hipErrorInvalidImage == 200 && hipErrorNoBinaryForGpu == 209, "");
_Static_assert(hipEventBlockingSync == 1 && hipEventDisableTiming == 2 && hipEventInterprocess == 4, "");
_Static_assert(sizeof(hipError_t) == 4 && sizeof(hipMemcpyKind) == 4 && sizeof(hipMemoryType) == 4, "");
int main(void) {
    return !(HIP_LAUNCH_PARAM_BUFFER_POINTER == (void *)1 && HIP_LAUNCH_PARAM_BUFFER_SIZE == (void *)2 &&
             HIP_LAUNCH_PARAM_END == (void *)3 && hipStreamPerThread == (hipStream_t)2);
}
"#;

/// The files whose constants are checked.
const USERS: [&str; 3] =
    ["hipfile-core/src/device/hip.rs", "hip-sys/src/hip.rs", "hip-sys/src/ais.rs"];

fn c_type(rust: &str) -> String {
    match rust.trim().split_once(' ') {
        Some(("*mut", pointee)) => format!("{} *", c_type(pointee)),
        Some(("*const", pointee)) => format!("{} const *", c_type(pointee)),
        _ => match rust.trim().trim_start_matches("::core::ffi::c_") {
            "uint" => "unsigned".into(),
            "ulonglong" => "unsigned long long".into(),
            "usize" => "size_t".into(),
            "f32" => "float".into(),
            number @ ("u64" | "i64" | "i32") => {
                format!("{}int{}_t", if number == "u64" { "u" } else { "" }, &number[1..])
            }
            named => named.into(),
        },
    }
}

/// The C checks for one file of bindings. `optional` names a function that the headers lack.
fn checks(bindings: &str, used: &str, optional: &str) -> Result<String> {
    let text = bindings.split_whitespace().collect::<Vec<_>>().join(" ");
    let statements =
        |start: &'static str| text.split(start).skip(1).filter_map(|rest| rest.split(';').next());
    let mut c = String::new();
    for function in statements("pub fn ") {
        let (name, rest) = function.split_once('(').context("a function has parameters")?;
        let (parameters, returns) =
            rest.split_once(") ->").context("a function returns a status")?;
        let mut types: Vec<_> = parameters
            .split(',')
            .filter_map(|parameter| parameter.split_once(": "))
            .map(|(_, rust)| c_type(rust))
            .collect();
        types.extend(types.is_empty().then(|| "void".into()));
        if name != optional {
            let ours = format!("{} ({})", c_type(returns), types.join(", "));
            writeln!(
                c,
                "_Static_assert(__builtin_types_compatible_p(__typeof__({name}), {ours}), \"{name}\");"
            )?;
        }
    }
    for constant in statements("pub const ") {
        let (name, rest) = constant.split_once(':').context("a constant has a type")?;
        let value = rest.rsplit(['=', '(']).next().unwrap_or_default().trim_matches([' ', ')']);
        if used
            .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
            .any(|word| word == name)
        {
            writeln!(c, "_Static_assert({name} == {value}u, \"{name}\");")?;
        }
    }
    for (start, operator) in [
        ("[\"Size of ", "sizeof"),
        ("[\"Alignment of ", "_Alignof"),
        ("[\"Offset of field: ", "offsetof"),
    ] {
        for layout in statements(start).filter(|layout| !layout.contains("__bindgen")) {
            let subject = layout
                .split('"')
                .next()
                .unwrap_or_default()
                .replace("::", ", ")
                .replace("type_", "type");
            let value = layout
                .rsplit("- ")
                .next()
                .unwrap_or_default()
                .trim_end_matches(|letter: char| !letter.is_ascii_digit());
            writeln!(c, "_Static_assert({operator}(struct {subject}) == {value}, \"{subject}\");")?;
        }
    }
    Ok(c)
}

pub(crate) fn run(shell: &Shell) -> Result<()> {
    let used = USERS.iter().map(|path| shell.read_file(path)).collect::<Result<String, _>>()?;
    let (hip, hsa) = (
        shell.read_file("hip-sys/src/bindings/hip.rs")?,
        shell.read_file("hip-sys/src/bindings/hsa.rs")?,
    );
    let storage = format!(
        "#include <hsa/hsa_ext_amd.h>\n{}_Static_assert(offsetof(hsa_amd_ais_file_handle_t, fd) == 0, \"\");\n",
        checks(&hsa, &used, "")?
    );
    // Before 6.2 there is no hipGetProcAddress, which we can do without.
    for (name, wheel, optional, storage) in [
        ("rocm7", headers::CURRENT, "", &*storage),
        ("rocm6", headers::ROCM_6, "hipGetProcAddress", ""),
    ] {
        let source = format!(
            "#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n{}{storage}{BY_HAND}",
            checks(&hip, &used, optional)?
        );
        let (include, program) =
            (headers::include(shell, wheel, "amd")?, shell.create_dir("target/abi")?.join(name));
        let file = program.with_extension("c");
        shell.write_file(&file, &source)?;
        cmd!(shell, "cc -std=gnu11 -w -D__HIP_PLATFORM_AMD__ -I{include} {file} -o {program}")
            .quiet()
            .run()?;
        cmd!(shell, "{program}").quiet().run()?;
        eprintln!("{name}: {} assertions hold", source.matches("_Static_assert").count());
    }
    Ok(())
}
