//! How much memory the process may use: the machine's, or less in a cgroup.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The names of a cgroup's files and counters, which differ between its two versions.
struct Version {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The counters of `memory.stat` that add up to the page cache.
    cache: [&'static str; 2],
}

const V1: Version = Version {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: Version = Version {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// A cgroup that limits the process's memory.
struct Cgroup {
    folder: PathBuf,
    version: &'static Version,
    limit: u64,
}

impl Cgroup {
    /// What is left under its limit, once the kernel has taken back the page cache.
    fn available(&self) -> u64 {
        let usage = read_number(&self.folder.join(self.version.usage)).unwrap_or(0);
        let counters = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
        let cache = self.version.cache.iter().filter_map(|name| counter(&counters, name)).sum();
        self.limit.saturating_sub(usage.saturating_sub(cache))
    }
}

/// The cgroups whose limits are under the machine's memory, as they were when the process first asked.
static CGROUPS: LazyLock<Vec<Cgroup>> = LazyLock::new(|| {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut cgroups = limiting_cgroups(&memberships, "/sys/fs/cgroup".as_ref());
    cgroups.retain(|cgroup| cgroup.limit < of_machine());
    cgroups
});

/// All of the machine's memory, in bytes.
pub(crate) fn of_machine() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// The limit in bytes.
pub fn bytes() -> u64 {
    CGROUPS.iter().map(|cgroup| cgroup.limit).fold(of_machine(), u64::min)
}

/// How many more bytes the process could use now. The page cache counts as free.
pub fn available() -> u64 {
    let counters = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let on_machine = counter(&counters, "MemAvailable:").map_or_else(of_machine, |kib| kib << 10);
    CGROUPS.iter().map(Cgroup::available).fold(on_machine, u64::min)
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The number after `name`, in a text with a counter on each line.
fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == name)?;
        words.next()?.parse().ok()
    })
}

/// Those of the process's cgroups, and of their ancestors, that have a limit. A container often shows
/// its own cgroup as the root, which is an ancestor of any path.
fn limiting_cgroups(memberships: &str, root: &Path) -> Vec<Cgroup> {
    let mut cgroups = Vec::new();
    for line in memberships.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let (mount, version) = match controllers {
            "" => (root.to_owned(), &V2),
            "memory" => (root.join("memory"), &V1),
            _ => continue,
        };
        for ancestor in Path::new(path.trim_start_matches('/')).ancestors() {
            let folder = mount.join(ancestor);
            let limits = version.limits.iter().filter_map(|name| read_number(&folder.join(name)));
            if let Some(limit) = limits.min() {
                cgroups.push(Cgroup { folder, version, limit });
            }
        }
    }
    cgroups
}

#[cfg(test)]
#[test]
fn each_limit_of_a_cgroup_and_its_ancestors_counts_and_the_page_cache_does_not() {
    let root = tempfile::tempdir().unwrap();
    let set = |path: &str, value: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value).unwrap();
    };
    let available = |memberships| -> Vec<_> {
        limiting_cgroups(memberships, root.path()).iter().map(Cgroup::available).collect()
    };
    set("pod/job/memory.max", "max\n");
    assert_eq!(available("0::/pod/job\n"), [0u64; 0]);
    set("pod/memory.max", "8000\n");
    set("pod/memory.current", "7000\n");
    set("pod/memory.stat", "anon 4000\ninactive_file 1000\nactive_file 2000\n");
    assert_eq!(available("0::/pod/job\n"), [4000]);
    set("pod/job/memory.high", "3000\n");
    assert_eq!(available("0::/pod/job\n"), [3000, 4000]);
    set("memory/memory.limit_in_bytes", "5000\n");
    set("memory/memory.usage_in_bytes", "5000\n");
    set("memory/memory.stat", "active_file 9\ntotal_active_file 100\ntotal_inactive_file 20\n");
    assert_eq!(available("3:cpu:/\n2:memory:/not/shown\n"), [120]);
}
