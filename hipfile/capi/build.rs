//! Gives the library the name that programs linked against hipFile ask for.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libhipfile.so.0");
    // Its threads outlive any `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
