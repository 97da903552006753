//! The lent backend: windows of the page cache are pinned, and the link reads them with no copy by
//! a CPU.
//!
//! The driver pins on one thread, at 20 to 35 ms a GB, which leaves the link and the other CPUs
//! with time to spare. So a lent job's pieces are cut as for staging. Several in a row make a
//! [`Window`], and workers stage single ones meanwhile. Whichever way is faster takes more of them.

mod bid;
mod pace;
mod window;

use std::ops::Range;
use std::sync::Arc;

use self::pace::{StagingPermit, StagingRate};
pub(crate) use self::window::{Frontier, Shape, Window};
use super::{Carrier, DirectMode, Work};
use crate::base::{Reason, cpus};
use crate::device::{Gpu, Loan};
use crate::plan::Plan;
use crate::pool::Workers;

/// How many windows are under way at once: one is mapped, one is pinned, and one is read.
const WINDOWS_UNDER_WAY: usize = 3;

/// When a device lends the page cache to its GPU, which then reads cached files with no copy by
/// a CPU. Only large blocking and background reads are lent.
///
/// Nothing is lent in a process that uses several GPUs or has an NCCL group, whatever the setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lending {
    /// On NVIDIA, while the GPU is idle and the CPUs alone are slower. That leaves out GPUs that use
    /// the host's page tables, such as Grace Hopper.
    #[default]
    Auto,
    /// Never.
    Off,
    /// On any runtime, with any number of CPUs, and while the GPU is busy too. On AMD and on
    /// Grace Hopper, a file that is cut short during such a read may fault the GPU and end the process.
    Always,
}

/// The lent backend's share of a device's settings, which say what each field means.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LentSettings {
    pub(crate) lending: Lending,
    pub(crate) limit: usize,
    pub(crate) direct_mode: DirectMode,
    /// Whether lending is known to pay on this device, and to be safe there.
    pub(crate) is_proven: bool,
}

#[derive(Debug)]
pub(crate) struct Lent {
    gpu: Arc<Gpu>,
    workers: Arc<Workers>,
    settings: LentSettings,
    pace: Arc<StagingRate>,
}

impl Lent {
    pub(crate) fn new(gpu: &Arc<Gpu>, workers: &Arc<Workers>, settings: LentSettings) -> Self {
        Self { gpu: Arc::clone(gpu), workers: Arc::clone(workers), settings, pace: Arc::default() }
    }

    /// Whether the setting is `Auto`.
    fn is_automatic(&self) -> bool {
        self.settings.lending != Lending::Always
    }

    fn cpus_suffice(&self) -> bool {
        self.is_automatic() && self.pace.suffices(self.workers.cap().min(cpus::available()))
    }

    /// The reason not to pin a window now, if there is one. This calls the driver.
    pub(crate) fn objection(&self) -> Option<Reason> {
        if !self.is_automatic() {
            return None;
        }
        let is_busy = || (!self.gpu.is_idle()).then_some(Reason::GpuBusy);
        self.gpu.loans().backoff_reason().or_else(is_busy)
    }

    /// A window on the first of these `pieces`, if one should be lent now. This does not block.
    pub(crate) fn next_window(
        &self,
        work: &Work,
        plan: &Plan,
        pieces: Range<usize>,
        frontier: &mut Frontier,
    ) -> Option<Window> {
        if self.gpu.loans().in_use() >= WINDOWS_UNDER_WAY || self.cpus_suffice() {
            return None;
        }
        let shape = Shape::of_first(work, plan, pieces, self.settings.limit)?;
        if frontier.has_passed(&shape) {
            return None;
        }
        let loan = Loan::plan(&self.gpu, shape.pages(), self.settings.limit)?;
        Some(Window { mapping: frontier.pass(&shape), shape, loan })
    }

    /// A permit for a worker to stage a piece, unless it would take the CPU that pins windows.
    pub(crate) fn admit_filler(&self) -> Option<StagingPermit> {
        let is_pinning = self.gpu.loans().in_use() > 0;
        self.pace.admit(if is_pinning { cpus::available() - 1 } else { usize::MAX })
    }
}

impl Carrier for Lent {
    fn workers(&self) -> &Arc<Workers> {
        &self.workers
    }

    fn needs_staging(&self) -> bool {
        true
    }

    fn as_lent(&self) -> Option<&Lent> {
        Some(self)
    }
}
