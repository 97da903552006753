//! What AMD's kernel driver says of its GPUs, in sysfs.

use std::fs;
use std::path::{Path, PathBuf};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology";

/// Names another folder for the topology, as it does for AMD's runtime.
const TOPOLOGY_VARIABLE: &str = "HSA_MODEL_TOPOLOGY";

/// The bit of `capability` that says that AIS has been set up on a GPU. The driver leaves it clear
/// in a virtual machine.
const AIS_CAPABILITY: u64 = 0x40;

/// Whether the driver lists GPUs, and has AIS on none of them. A topology that cannot be read, as
/// in some containers, denies nothing.
pub(crate) fn denies_ais() -> bool {
    let folder = std::env::var_os(TOPOLOGY_VARIABLE).map_or_else(|| TOPOLOGY.into(), PathBuf::from);
    let capabilities = gpu_capabilities(&folder);
    !capabilities.is_empty() && capabilities.iter().all(|bits| bits & AIS_CAPABILITY == 0)
}

/// The `capability` of each node that is a GPU.
fn gpu_capabilities(topology: &Path) -> Vec<u64> {
    let nodes = fs::read_dir(topology.join("nodes")).into_iter().flatten().flatten();
    let capability = |node: fs::DirEntry| {
        let properties = fs::read_to_string(node.path().join("properties")).ok()?;
        let is_gpu = property(&properties, "simd_count")? > 0;
        property(&properties, "capability").filter(|_| is_gpu)
    };
    nodes.filter_map(capability).collect()
}

/// Each line has a name and a decimal number.
fn property(properties: &str, name: &str) -> Option<u64> {
    let mut lines = properties.lines().filter_map(|line| line.split_once(' '));
    lines.find(|(key, _)| *key == name)?.1.trim().parse().ok()
}
