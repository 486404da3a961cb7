//! Terminals, notifier chains, security hooks and binary formats.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::tables::TableKind;
use super::{MAX_ENTRIES, Place, Subject, Visitor};
use crate::hooks::Fault;
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing};

/// `NR_LDISCS`, as Linux 5.10 has it.
const DISCIPLINES: u64 = 30;
/// No chain has near this many.
const MAX_CALLBACKS: usize = 1 << 16;

const CHAINS: [(&str, &str); 15] = [
    ("keyboard_notifier_list", "atomic"),
    ("vt_notifier_list", "atomic"),
    ("die_chain", "atomic"),
    ("panic_notifier_list", "atomic"),
    ("restart_handler_list", "atomic"),
    ("netevent_notif_chain", "atomic"),
    ("inet6addr_chain", "atomic"),
    ("module_notify_list", "blocking"),
    ("reboot_notifier_list", "blocking"),
    ("inetaddr_chain", "blocking"),
    ("netlink_chain", "blocking"),
    ("oom_notify_list", "blocking"),
    ("pm_chain_head", "blocking"),
    ("usb_notifier_list", "blocking"),
    ("netdev_chain", "raw"),
];

struct TerminalLayout {
    head: VirtAddr,
    link: u64,
    name: Integer,
    operations: u64,
    disciplines: VirtAddr,
}

impl Layout for TerminalLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            head: kernel.symbols.require("tty_drivers")?,
            link: kernel.offset("tty_driver.tty_drivers")?,
            name: kernel.integer("tty_driver.name")?,
            operations: kernel.offset("tty_driver.ops")?,
            disciplines: kernel.symbols.require("tty_ldiscs")?,
        })
    }
}

struct NotifierLayout {
    heads: Vec<(&'static str, VirtAddr)>,
    next: Integer,
    function: u64,
}

impl Layout for NotifierLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let mut heads = Vec::new();
        for (name, kind) in CHAINS {
            if let Some(chain) = kernel.symbols.address(name) {
                heads.push((name, chain + kernel.offset(&format!("{kind}_notifier_head.head"))?));
            }
        }
        Ok(Self {
            heads,
            next: kernel.integer("notifier_block.next")?,
            function: kernel.offset("notifier_block.notifier_call")?,
        })
    }
}

struct SecurityLayout {
    table: VirtAddr,
    /// Each hook's name, and the offset of its list or of each of its static calls.
    hooks: Vec<(String, u64)>,
    function: u64,
    entries: SecurityEntries,
}

enum SecurityEntries {
    /// They are rings before Linux 4.17, and then chains.
    Lists { link: u64, is_ring: bool },
    /// From Linux 6.12.
    StaticCalls { key: Integer, entry: Integer },
}

impl Layout for SecurityLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let name = |name: &[u8]| GuestText::from(name).to_string();
        if let Some(table) = kernel.symbols.address("security_hook_heads") {
            let heads = kernel.structure("security_hook_heads")?;
            return Ok(Self {
                table,
                hooks: heads
                    .members()
                    .map(|(hook, member)| (name(hook), member.offset()))
                    .collect(),
                function: kernel.offset("security_hook_list.hook")?,
                entries: SecurityEntries::Lists {
                    link: kernel.offset("security_hook_list.list")?,
                    is_ring: kernel.member("security_hook_list.list.prev").is_ok(),
                },
            });
        }
        kernel.symbols.address("security_capable").ok_or(Missing::Mechanism("security modules"))?;
        let (table, mut hooks) = (kernel.symbols.require("static_calls_table")?, Vec::new());
        for (hook, member) in kernel.structure("lsm_static_calls_table")?.members() {
            let calls = member.array()?;
            hooks.extend(
                (0..calls.len.min(64))
                    .map(|index| (name(hook), member.offset() + index * calls.stride)),
            );
        }
        let entries = SecurityEntries::StaticCalls {
            key: kernel.integer("lsm_static_call.key")?,
            entry: kernel.integer("lsm_static_call.hl")?,
        };
        Ok(Self { table, hooks, function: kernel.offset("security_hook_list.hook")?, entries })
    }
}

struct FormatLayout {
    head: VirtAddr,
    link: u64,
}

impl Layout for FormatLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        // The head is called `formats`, as tables of drivers are. So the walk starts from an entry.
        let link = kernel.offset("linux_binfmt.lh")?;
        Ok(Self { head: kernel.symbols.require("elf_format")? + link, link })
    }
}

impl Visitor<'_, '_> {
    pub(super) fn terminals(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<TerminalLayout>()?);
        for index in 0..DISCIPLINES {
            let place = Place::new(
                look.slot(layout.disciplines, index),
                Subject::Fixed("a line discipline"),
                "entry",
            );
            let expected = (index == 0).then_some("n_tty_ops");
            self.table(Place { host: VirtAddr(0), expected, ..place }, TableKind::Discipline)?;
        }
        Ok(look.each_listed(layout.head, layout.link, MAX_ENTRIES, |driver| {
            let subject = Subject::Named("terminal driver", look.pointer(driver, layout.name)?);
            self.table(
                Place::new(driver + layout.operations, subject, "ops"),
                TableKind::Terminal,
            )?;
            Ok(())
        })?)
    }

    pub(super) fn notifiers(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<NotifierLayout>()?);
        let mut outcome = Ok(());
        for &(name, head) in &layout.heads {
            outcome = outcome.and(look.each_chained(look.follow(head)?, MAX_CALLBACKS, |block| {
                self.callback(Place::new(
                    block + layout.function,
                    Subject::Fixed(name),
                    "notifier_call",
                ))?;
                Ok(look.pointer(block, layout.next)?)
            }));
        }
        Ok(outcome?)
    }

    /// No module can register one.
    pub(super) fn security_hooks(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<SecurityLayout>()?);
        for (name, offset) in &layout.hooks {
            let (hook, subject) = (layout.table + *offset, Subject::Fixed("the security hook"));
            let mut visit =
                |at| self.callback(Place { host: layout.table, ..Place::new(at, subject, name) });
            match layout.entries {
                SecurityEntries::Lists { link, is_ring: true } => {
                    look.each_listed(hook, link, 64, |entry| Ok(visit(entry + layout.function)?))?;
                }
                SecurityEntries::Lists { link, .. } => {
                    look.each_hashed(hook, link, 64, |entry| Ok(visit(entry + layout.function)?))?;
                }
                SecurityEntries::StaticCalls { key, entry } => {
                    let entry = look.pointer(hook, entry)?;
                    if !entry.is_null() {
                        visit(entry + layout.function)?;
                        visit(look.pointer(hook, key)?)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn binary_formats(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<FormatLayout>()?);
        Ok(look.each_listed(layout.head, layout.link, MAX_CALLBACKS, |format| {
            if look.kernel.symbols.is_at("formats", format + layout.link) {
                return Ok(());
            }
            Ok(self.operations(format, TableKind::Format, Subject::Fixed("a binary format"))?)
        })?)
    }
}
