//! `struct kthread` and `struct worker`, which give kernel threads their long names.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::Tasks;
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing};

const PF_WQ_WORKER: u64 = 0x20;
/// `/proc` shows no more of a name.
const MAX_NAME: usize = 63;

struct KthreadLayout {
    kthread: Integer,
    full_name: Option<Integer>,
    worker: Integer,
    pool: Integer,
    current_work: Integer,
    description: u64,
}

impl Layout for KthreadLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (task, kthread) = (kernel.structure("task_struct")?, kernel.structure("kthread")?);
        let worker = kernel.structure("worker")?;
        // Before Linux 4.18, `/proc` showed the short name.
        kernel.symbols.require("wq_worker_comm")?;
        Ok(Self {
            // Linux 5.17 gave the pointer a member of its own, and began to keep long names.
            kthread: task.integer("worker_private").or_else(|_| task.integer("set_child_tid"))?,
            full_name: kthread.integer("full_name").ok(),
            worker: kthread.integer("data")?,
            pool: worker.integer("pool")?,
            current_work: worker.integer("current_work")?,
            description: worker.offset("desc")?,
        })
    }
}

impl Tasks<'_, '_> {
    /// The name that `/proc` shows for a kernel thread whose task holds `short`.
    pub(super) fn kthread_name(
        &self,
        task: VirtAddr,
        flags: u64,
        short: &GuestText,
    ) -> Option<GuestText> {
        let (look, layout) = (self.look, self.look.kernel.layout::<KthreadLayout>().ok()?);
        let kthread = look.pointer(task, layout.kthread).ok()?;
        let full = || look.text(look.pointer(kthread, layout.full_name?).ok()?, MAX_NAME).ok();
        if flags & PF_WQ_WORKER == 0 {
            return full();
        }
        // Kernels that name a rescuer after its queue alone show that name cut short.
        let full = short.as_bytes().starts_with(b"kworker/").then(full).flatten();
        let mut name = full.as_ref().unwrap_or(short).as_bytes().to_vec();
        let worker = look.pointer(kthread, layout.worker).ok()?;
        let description = look.text(worker + layout.description, MAX_NAME).ok()?;
        if !look.pointer(worker, layout.pool).ok()?.is_null() && !description.as_bytes().is_empty()
        {
            name.push(if look.pointer(worker, layout.current_work).ok()?.is_null() {
                b'-'
            } else {
                b'+'
            });
            name.extend(description.as_bytes());
        }
        name.truncate(MAX_NAME);
        Some(name[..].into())
    }
}
