//! How much memory the process may use: the machine's, or less in a cgroup.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// The limit in bytes, as it was when the process first asked.
pub(crate) fn bytes() -> u64 {
    static LIMIT: LazyLock<u64> = LazyLock::new(|| {
        let system = rustix::system::sysinfo();
        let machine = system.totalram * u64::from(system.mem_unit);
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        of_cgroups(&memberships, "/sys/fs/cgroup".as_ref()).unwrap_or(machine).min(machine)
    });
    *LIMIT
}

/// The lowest limit of the process's cgroups and of their ancestors. A container often shows its
/// own cgroup as the root, which is an ancestor of any path.
fn of_cgroups(memberships: &str, root: &Path) -> Option<u64> {
    let mut limits = Vec::new();
    for line in memberships.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let (mount, names): (_, &[&str]) = match controllers {
            "" => (root.to_owned(), &["memory.max", "memory.high"]),
            "memory" => (root.join("memory"), &["memory.limit_in_bytes"]),
            _ => continue,
        };
        for cgroup in Path::new(path.trim_start_matches('/')).ancestors() {
            let read = |name| fs::read_to_string(mount.join(cgroup).join(name)).ok();
            limits.extend(names.iter().filter_map(|name| read(name)?.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
#[test]
fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
    let root = tempfile::tempdir().unwrap();
    let set = |path: &str, value: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value).unwrap();
    };
    set("pod/job/memory.max", "max\n");
    assert_eq!(of_cgroups("0::/pod/job\n", root.path()), None);
    set("pod/memory.max", "8000\n");
    assert_eq!(of_cgroups("0::/pod/job\n", root.path()), Some(8000));
    set("memory/memory.limit_in_bytes", "5000\n");
    assert_eq!(of_cgroups("3:cpu:/\n2:memory:/not/shown\n", root.path()), Some(5000));
}
