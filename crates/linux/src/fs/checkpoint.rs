//! The functions at which the kernel asks whether a file that it has found may be used.

use std::fmt;

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Context;
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing, Unreadable};

const PROT_READ: u64 = 1;
const READ_IMPLIES_EXEC: u64 = 0x40_0000;
const PROT_EXEC: u64 = 4;
const VM_EXEC: u64 = 4;
const MAP_SHARED: u64 = 1;
const MAY_EXEC: u64 = 1;
const MAY_WRITE: u64 = 2;
const MAY_READ: u64 = 4;
const FMODE_READ: u64 = 1;
const FMODE_WRITE: u64 = 2;
const FMODE_EXEC: u64 = 0x20;

/// One such function. Each may sleep, and all but the last may return an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checkpoint {
    /// A file has been opened.
    Open,
    /// A file is about to be opened.
    Opening,
    /// A program, a script or a script's interpreter is about to run.
    Exec,
    /// Something is about to be mapped.
    Map,
    /// A mapping is about to get other rights.
    Protect,
    /// The kernel is about to read a file for itself.
    KernelRead,
    /// A module lies unpacked in memory, and is told of by its `struct load_info`.
    ModuleInfo,
    /// The same, told of by its address and length.
    ModuleBytes,
    /// A file system is about to go.
    Unmount,
}

/// What a file is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Purpose {
    /// To be read.
    Open,
    /// To be run.
    Exec,
    /// To be mapped as code, as a library is.
    Map,
    /// To be loaded as a module.
    Module,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["open", "exec", "map", "module"][*self as usize])
    }
}

/// What limits the ways in which a thread can be made to read a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    /// Nothing.
    Free,
    /// It may hold the lock on its address space, under which no inode may be locked.
    Locked,
    /// The file system has yet to open the file.
    Opening,
}

/// What a thread at a checkpoint is about to do.
#[derive(Clone, Copy, Debug)]
pub enum Intent {
    /// Nothing that involves a file's content.
    Nothing,
    /// Use a file, or change it, or both.
    File {
        /// Its `struct file`, which the thread keeps alive.
        file: VirtAddr,
        /// How it uses the content, if it does.
        purpose: Option<Purpose>,
        /// Whether it gains a way to change the content that may leave the file's times alone.
        may_write: bool,
        /// What may be asked of the thread.
        stance: Stance,
    },
    /// Load the module at this address, of this length.
    Module(VirtAddr, u64),
    /// Drop this `struct super_block`, whose address another may get.
    Unmount(VirtAddr),
}

struct CheckpointLayout {
    program: Integer,
    personality: Integer,
    mode: Integer,
    flags: Integer,
    region_file: Integer,
    region_flags: Integer,
    /// The values of `kernel_read_file_id` that mean a module. `kernel_load_data_id` has the same.
    module_ids: Vec<u64>,
    module_image: Option<(Integer, Integer)>,
}

impl Layout for CheckpointLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let types = kernel.types();
        let ids = ["READING_MODULE", "READING_MODULE_COMPRESSED"]
            .map(|name| types.enumerator("kernel_read_file_id", name));
        ids[0].clone()?;
        Ok(Self {
            program: kernel.integer("linux_binprm.file")?,
            personality: kernel.integer("task_struct.personality")?,
            mode: kernel.integer("file.f_mode")?,
            flags: kernel.integer("file.f_flags")?,
            region_file: kernel.integer("vm_area_struct.vm_file")?,
            region_flags: kernel.integer("vm_area_struct.vm_flags")?,
            module_ids: ids.into_iter().flatten().collect(),
            module_image: kernel
                .integer("load_info.hdr")
                .ok()
                .zip(kernel.integer("load_info.len").ok()),
        })
    }
}

impl Look<'_> {
    /// The checkpoints that all code passes, and perhaps every open, with the most important first.
    pub fn checkpoints(&self, with_opens: bool) -> Result<Vec<(Checkpoint, VirtAddr)>, Missing> {
        use Checkpoint::*;
        self.kernel.layout::<CheckpointLayout>()?;
        let find = |checkpoint, name| Ok((checkpoint, self.kernel.symbols.require(name)?));
        // IMA had the better place to itself until Linux 6.9.
        let open = || {
            let after = find(Open, "security_file_post_open").or(find(Open, "ima_file_check"));
            after.or(find(Opening, "security_file_open"))
        };
        let mut all: Vec<Result<_, Missing>> = with_opens.then(open).into_iter().collect();
        all.extend([
            find(Exec, "security_bprm_check"),
            find(Map, "security_mmap_file"),
            find(Protect, "security_file_mprotect"),
        ]);
        if self.modules().is_ok() {
            // Only the first sees what the kernel has unpacked itself, but it may be inlined.
            let image = find(ModuleInfo, "module_sig_check");
            all.push(image.or_else(|_| find(ModuleBytes, "security_kernel_post_load_data")));
            all.push(find(KernelRead, "security_kernel_read_file"));
        }
        all.push(find(Unmount, "generic_shutdown_super"));
        all.into_iter().collect()
    }

    /// Reads the arguments with which a thread has come to a checkpoint.
    pub fn intent(&self, at: Checkpoint, context: &Context) -> Result<Intent, Unreadable> {
        let layout = self.kernel.layout::<CheckpointLayout>()?;
        let [first, second, third, ..] = context.arguments();
        let first = VirtAddr(first);
        let is_module = |id: u64| layout.module_ids.contains(&(id as u32).into());
        let intent = |file: VirtAddr, purpose: Option<Purpose>, may_write: bool, stance| {
            if file.is_null() || purpose.is_none() && !may_write {
                return Intent::Nothing;
            }
            Intent::File { file, purpose, may_write, stance }
        };
        Ok(match at {
            Checkpoint::Open => {
                let purpose = [(MAY_EXEC, Purpose::Exec), (MAY_READ, Purpose::Open)]
                    .into_iter()
                    .find_map(|(bit, purpose)| (second & bit != 0).then_some(purpose));
                intent(first, purpose, second & MAY_WRITE != 0, Stance::Free)
            }
            Checkpoint::Opening => {
                let mode = self.integer(first, layout.mode)?;
                let is_run = self.integer(first, layout.flags)? & FMODE_EXEC != 0;
                let purpose = if is_run { Purpose::Exec } else { Purpose::Open };
                let purpose = (mode & FMODE_READ != 0).then_some(purpose);
                intent(first, purpose, mode & FMODE_WRITE != 0, Stance::Opening)
            }
            Checkpoint::Exec => intent(
                self.pointer(first, layout.program)?,
                Some(Purpose::Exec),
                false,
                Stance::Free,
            ),
            Checkpoint::Map if !first.is_null() => {
                let is_shared = third & MAP_SHARED != 0;
                let may_write = is_shared && self.integer(first, layout.mode)? & FMODE_WRITE != 0;
                let is_code = second & PROT_EXEC != 0
                    || second & PROT_READ != 0 && {
                        let task = VirtAddr(self.caller(context)?.address);
                        self.integer(task, layout.personality)? & READ_IMPLIES_EXEC != 0
                    };
                // `remap_file_pages` comes here with the lock, and only for shared mappings.
                intent(
                    first,
                    is_code.then_some(Purpose::Map),
                    may_write,
                    if is_shared { Stance::Locked } else { Stance::Free },
                )
            }
            Checkpoint::Protect
                if third & PROT_EXEC != 0
                    && self.integer(first, layout.region_flags)? & VM_EXEC == 0 =>
            {
                intent(
                    self.pointer(first, layout.region_file)?,
                    Some(Purpose::Map),
                    false,
                    Stance::Locked,
                )
            }
            Checkpoint::KernelRead if is_module(second) => {
                intent(first, Some(Purpose::Module), false, Stance::Free)
            }
            Checkpoint::ModuleInfo => {
                let (start, len) = layout.module_image.ok_or(Missing::Mechanism("load_info"))?;
                Intent::Module(self.pointer(first, start)?, self.integer(first, len)?)
            }
            Checkpoint::ModuleBytes if is_module(third) => Intent::Module(first, second),
            Checkpoint::Unmount => Intent::Unmount(first),
            _ => Intent::Nothing,
        })
    }
}
