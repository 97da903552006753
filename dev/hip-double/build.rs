//! Builds the library's checksum kernel for the host.

fn main() {
    println!("cargo::rerun-if-changed=src/checksum_kernel.c");
    println!("cargo::rerun-if-changed=../../hipfile-core/kernels/checksum.c");
    cc::Build::new().file("src/checksum_kernel.c").opt_level(2).compile("checksum_kernel");
}
