//! A GPU's NUMA node, and how memory and threads are kept near it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::path::Path;
use std::ptr;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::region::Region;

/// The most nodes that Linux can be built for.
const MAX_NODES: usize = 1024;

const WORD_BITS: usize = c_ulong::BITS as usize;

/// One of a machine's several NUMA nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    number: usize,
    cpus: CpuSet,
}

/// The numbers in a list such as `0-3,8`, up to the first that no set of CPUs can hold.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for item in text.trim().split_terminator(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let last = last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
        numbers.extend(first.parse::<usize>().ok()?..=last);
    }
    Some(numbers)
}

/// A PCI address as sysfs spells it. A driver may use capitals, or more digits for the domain.
fn sysfs_name(address: &str) -> Option<String> {
    let (domain, rest) = address.split_once(':')?;
    let domain = u32::from_str_radix(domain, 16).ok()?;
    Some(format!("{domain:04x}:{}", rest.to_ascii_lowercase()))
}

impl Node {
    /// The node of the PCI device at `address`. There is none on a machine with one node, or if the
    /// firmware does not say.
    pub(crate) fn of_pci_device(address: &str) -> Option<Self> {
        Self::find(Path::new("/sys"), address)
    }

    fn find(sysfs: &Path, address: &str) -> Option<Self> {
        let read = |name: &str| std::fs::read_to_string(sysfs.join(name)).ok();
        let online = parse_list(&read("devices/system/node/online")?)?;
        let number = read(&format!("bus/pci/devices/{}/numa_node", sysfs_name(address)?))?;
        // An unknown node is given as -1.
        let number = number.trim().parse().ok()?;
        if online.len() < 2 || !online.contains(&number) || number >= MAX_NODES {
            return None;
        }
        let mut cpus = CpuSet::new();
        let listed = parse_list(&read(&format!("devices/system/node/node{number}/cpulist"))?)?;
        listed.into_iter().for_each(|cpu| cpus.set(cpu));
        Some(Self { number, cpus })
    }

    /// Those of its CPUs that are among `allowed`.
    fn cpus_among(&self, allowed: &CpuSet) -> CpuSet {
        let mut both = CpuSet::new();
        let is_in_both = |cpu: &usize| self.cpus.is_set(*cpu) && allowed.is_set(*cpu);
        (0..CpuSet::MAX_CPU).filter(is_in_both).for_each(|cpu| both.set(cpu));
        both
    }

    /// How many of its CPUs the calling thread may run on.
    pub(crate) fn allowed_cpus(&self) -> usize {
        sched_getaffinity(None).map_or(0, |allowed| self.cpus_among(&allowed).count() as usize)
    }

    /// Asks that the pages of `region` come from this node for as long as it has any. A policy that
    /// the user has set, as with `numactl --membind`, stands. A refusal costs only speed.
    pub(crate) fn prefer_for(&self, region: &Region) {
        let mut nodes: [c_ulong; _] = [0; MAX_NODES / WORD_BITS];
        nodes[self.number / WORD_BITS] = 1 << (self.number % WORD_BITS);
        let mut policy: c_int = libc::MPOL_DEFAULT;
        let none = ptr::null_mut::<c_ulong>();
        // SAFETY: the first call writes only `policy`. The second reads one bit fewer of `nodes`
        // than it is told, and changes no content of the region, which is mapped.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, none, 0usize, none, 0usize);
            if policy == libc::MPOL_DEFAULT {
                libc::syscall(
                    libc::SYS_mbind,
                    region.address().0,
                    region.size(),
                    libc::MPOL_PREFERRED as usize,
                    nodes.as_ptr(),
                    MAX_NODES + 1,
                    0usize,
                );
            }
        }
    }
}

/// Where the thread that owns this runs.
#[derive(Debug, Default)]
pub(crate) struct Affinity {
    node: Option<usize>,
    narrowed: Option<Narrowed>,
}

/// A thread's affinity before and after we changed it.
#[derive(Debug)]
struct Narrowed {
    from: CpuSet,
    to: CpuSet,
}

impl Affinity {
    /// Keeps the thread to those of the node's CPUs that it is allowed. With no node, or no such
    /// CPU, it may use all that it is allowed. This makes no system call if the node is the same.
    pub(crate) fn move_to(&mut self, node: Option<&Node>) {
        let number = node.map(|node| node.number);
        if self.node == number {
            return;
        }
        self.node = number;
        let Ok(current) = sched_getaffinity(None) else { return };
        // If someone else has set the affinity since we did, theirs is what is allowed.
        let ours = self.narrowed.take().filter(|narrowed| narrowed.to == current);
        let from = ours.map_or(current, |narrowed| narrowed.from);
        let near = node.map(|node| node.cpus_among(&from)).filter(|cpus| cpus.count() > 0);
        let to = near.unwrap_or(from);
        let to = if sched_setaffinity(None, &to).is_ok() { to } else { current };
        self.narrowed = Some(Narrowed { from, to });
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    /// The node of a GPU at 0000:3b:00.0, in a made-up sysfs with these contents.
    fn find(online: &str, node: &str, cpus: &str, address: &str) -> Option<Node> {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, content) in [
            ("devices/system/node/online".to_owned(), online),
            ("bus/pci/devices/0000:3b:00.0/numa_node".to_owned(), node),
            (format!("devices/system/node/node{node}/cpulist"), cpus),
        ] {
            let path = sysfs.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
        Node::find(sysfs.path(), address)
    }

    /// One of several made-up nodes.
    pub(crate) fn node(number: usize, cpus: &[usize]) -> Node {
        let cpus: Vec<_> = cpus.iter().map(usize::to_string).collect();
        find("0-3", &number.to_string(), &cpus.join(","), "0000:3b:00.0").unwrap()
    }

    fn list(cpus: &CpuSet) -> Vec<usize> {
        (0..CpuSet::MAX_CPU).filter(|cpu| cpus.is_set(*cpu)).collect()
    }

    /// The CPUs that the calling thread may run on.
    pub(crate) fn affinity() -> Vec<usize> {
        list(&sched_getaffinity(None).unwrap())
    }

    /// Says that a test is skipped. The harness hides what `eprintln` says.
    pub(crate) fn skip(reason: &str) {
        let _ = writeln!(std::io::stderr(), "skipped: {reason}");
    }

    #[test]
    fn a_node_is_found_however_the_driver_spells_the_address() {
        for address in ["0000:3b:00.0", "0000:3B:00.0", "00000000:3B:00.0"] {
            let node = find("0-1", "1", "4-6,12", address).unwrap();
            assert_eq!((node.number, list(&node.cpus)), (1, vec![4, 5, 6, 12]));
        }
        let without_cpus = find("0,2", "2", "", "0000:3b:00.0").unwrap();
        assert_eq!(without_cpus.allowed_cpus(), 0);
    }

    #[test]
    fn one_node_or_an_unknown_one_is_none() {
        assert_eq!(find("0", "0", "0-7", "0000:3b:00.0"), None);
        assert_eq!(find("0-1", "-1", "0-7", "0000:3b:00.0"), None);
        assert_eq!(find("0-1", "2", "0-7", "0000:3b:00.0"), None);
        assert_eq!(find("0-1", "1", "seven", "0000:3b:00.0"), None);
        assert_eq!(find("0-1", "1", "0-7", "0000:3c:00.0"), None);
        assert_eq!(find("0-1", "1", "0-7", ""), None);
    }

    #[test]
    fn a_thread_keeps_to_a_nodes_allowed_cpus_and_never_to_none() {
        let allowed = affinity();
        let [first, .., last] = allowed[..] else { return skip("this needs two CPUs") };
        let forbidden = CpuSet::MAX_CPU - 1;
        let moves = move || {
            let mut thread_affinity = Affinity::default();
            let mut affinity_on = |node: Option<Node>| {
                thread_affinity.move_to(node.as_ref());
                affinity()
            };
            assert_eq!(affinity_on(Some(node(0, &[first, forbidden]))), [first]);
            assert_eq!(affinity_on(Some(node(1, &[last]))), [last]);
            assert_eq!(affinity_on(Some(node(2, &[forbidden]))), allowed);
            assert_eq!(affinity_on(Some(node(1, &[last]))), [last]);
            assert_eq!(affinity_on(None), allowed);

            sched_setaffinity(None, &node(0, &[first]).cpus).unwrap();
            assert_eq!(
                affinity_on(Some(node(1, &[last]))),
                [first],
                "the operator's choice stands"
            );
        };
        std::thread::spawn(moves).join().unwrap();
    }

    #[test]
    fn memory_prefers_the_node_and_is_not_bound_to_it() {
        let policy_of = |region: &Region| {
            let maps = fs::read_to_string("/proc/self/numa_maps").ok()?;
            let start = |line: &str| usize::from_str_radix(line.split(' ').next()?, 16).ok();
            let line = maps.lines().rfind(|line| start(line) <= Some(region.address().0))?;
            line.split(' ').nth(1).map(str::to_owned)
        };
        let region = Region::new(4 << 20).unwrap();
        // SAFETY: the call is given nowhere to write.
        let may_ask = unsafe {
            libc::syscall(libc::SYS_get_mempolicy, 0usize, 0usize, 0usize, 0usize, 0usize)
        } == 0;
        if !may_ask || policy_of(&region).as_deref() != Some("default") {
            return skip("this needs NUMA policies, and none set");
        }
        node(0, &[0]).prefer_for(&region);
        assert_eq!(policy_of(&region).as_deref(), Some("prefer:0"));
    }
}
