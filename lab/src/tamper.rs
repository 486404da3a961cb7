//! Leaves in an idle guest, from the host, the marks that the checks look for.

use anyhow::{Result, bail};

use crate::{Edit, KernelMemory, Words};

/// A place where the kernel records its processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessTable {
    /// The list that starts at `init_task`.
    TaskList,
    /// The table that `/proc`, and so `ps`, is made from.
    PidTable,
    /// The parent's list of children.
    ChildList,
}

/// A place where the kernel records its modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModuleTable {
    /// The list that `/proc/modules` is made from.
    List,
    /// The set behind `/sys/module`.
    Sysfs,
    /// The tree of the modules' memory. It is emptied, so it must hold no other module.
    AddressTree,
}

impl<W: Words> KernelMemory<'_, W> {
    /// Asks in one go for the symbols that the marks need, and for `others`.
    pub fn prepare_marks(&self, others: &[&str]) -> Result<()> {
        let tables =
            ["init_task", "init_pid_ns", "modules", "mod_tree", "sys_call_table", "idt_table"];
        self.look_up(&[&tables, others].concat())
    }

    /// The address of a process's `task_struct`.
    pub fn task(&self, pid: u32) -> Result<u64> {
        let (link, id) = (self.offset("task_struct", "tasks")?, self.offset("task_struct", "pid")?);
        self.find(self.symbol("init_task")? + link, link, |task| {
            Ok(self.read(task + id)? as u32 == pid)
        })
    }

    /// The address of a `struct module`.
    pub fn module(&self, name: &str) -> Result<u64> {
        let (link, text) = (self.offset("module", "list")?, self.offset("module", "name")?);
        self.find(
            self.symbol("modules")?,
            link,
            |module| Ok(self.read_name(module + text)? == name),
        )
    }

    /// Takes a process out of these tables.
    pub fn hide_process(&self, pid: u32, tables: &[ProcessTable]) -> Result<Edit> {
        let task = self.task(pid)?;
        let mut words = Vec::new();
        for table in tables {
            words.extend(match table {
                ProcessTable::TaskList => {
                    self.unlink(task + self.offset("task_struct", "tasks")?)?
                }
                ProcessTable::ChildList => {
                    self.unlink(task + self.offset("task_struct", "sibling")?)?
                }
                ProcessTable::PidTable => vec![(self.pid_slot(pid)?, 0)],
            });
        }
        self.write(&words)
    }

    /// Takes a module out of these tables.
    pub fn hide_module(&self, name: &str, tables: &[ModuleTable]) -> Result<Edit> {
        let module = self.module(name)?;
        let mut words = Vec::new();
        for table in tables {
            words.extend(match table {
                ModuleTable::List => self.unlink(module + self.offset("module", "list")?)?,
                ModuleTable::Sysfs => self.unlink(
                    module + self.offset("module", "mkobj")? + self.offset("kobject", "entry")?,
                )?,
                ModuleTable::AddressTree => {
                    let roots =
                        self.symbol("mod_tree")? + self.offset("latch_tree_root", "tree")?;
                    vec![(roots, 0), (roots + self.word(), 0)]
                }
            });
        }
        self.write(&words)
    }

    /// Points an entry of `sys_call_table` elsewhere. Choose a call that the guest never makes.
    pub fn redirect_syscall(&self, number: u64, target: u64) -> Result<Edit> {
        self.write(&[(self.symbol("sys_call_table")? + number * self.word(), target)])
    }

    /// Points a gate of the IDT elsewhere. Choose a vector that never fires.
    pub fn redirect_interrupt(&self, vector: u64, target: u64) -> Result<Edit> {
        let gate = self.symbol("idt_table")? + vector * 2 * self.word();
        if self.word() == 4 {
            let (low, high) = (self.read(gate)? & 0xffff_0000, self.read(gate + 4)? & 0xffff);
            return self
                .write(&[(gate, low | target & 0xffff), (gate + 4, high | target & 0xffff_0000)]);
        }
        let flags = self.read(gate)? & 0x0000_ffff_ffff_0000;
        let low = flags | (target & 0xffff) | ((target & 0xffff_0000) << 32);
        self.write(&[(gate, low), (gate + 8, target >> 32)])
    }

    /// Walks a list from its tail, where the newest process is.
    fn find(&self, head: u64, link: u64, wanted: impl Fn(u64) -> Result<bool>) -> Result<u64> {
        let mut node = self.read(head + self.word())?;
        while node != head {
            if wanted(node - link)? {
                return Ok(node - link);
            }
            node = self.read(node + self.word())?;
        }
        bail!("it is not on the list at {head:#x}")
    }

    /// The words that take a node out of its list.
    pub fn unlink(&self, node: u64) -> Result<Vec<(u64, u64)>> {
        let (next, previous) = (self.read(node)?, self.read(node + self.word())?);
        Ok(vec![
            (next + self.word(), previous),
            (previous, next),
            (node, node),
            (node + self.word(), node),
        ])
    }

    /// The slot of the first pid namespace's radix tree that holds this pid.
    fn pid_slot(&self, pid: u32) -> Result<u64> {
        let tree = self.offset("pid_namespace", "idr")? + self.offset("idr", "idr_rt")?;
        let mut slot = self.symbol("init_pid_ns")? + tree + self.offset("xarray", "xa_head")?;
        loop {
            // A pointer to a node is tagged with 2.
            let node = self.read(slot)? - 2;
            let shift = self.read(node + self.offset("xa_node", "shift")?)? as u8;
            slot = node
                + self.offset("xa_node", "slots")?
                + u64::from((pid >> shift) % 64) * self.word();
            if shift == 0 {
                return Ok(slot);
            }
        }
    }
}
