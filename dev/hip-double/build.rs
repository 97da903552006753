//! Builds the library's kernels, other than the copy's, for the host.

fn main() {
    println!("cargo::rerun-if-changed=src/built_kernels.c");
    println!("cargo::rerun-if-changed=../../hipfile-core/kernels");
    cc::Build::new().file("src/built_kernels.c").opt_level(2).compile("built_kernels");
}
