//! `struct files_struct`: a process's table of descriptors.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{File, Files};
use crate::{Damage, Kernel, Missing, Walk};

/// Sixteen times the default of `fs.nr_open`.
const MAX_DESCRIPTORS: usize = 1 << 24;
const O_CLOEXEC: u32 = 0o2000000;

/// A descriptor that is open.
#[derive(Clone, Copy, Debug)]
pub struct OpenFile {
    /// Its number.
    pub number: u32,
    /// Its file.
    pub file: File,
    /// The flags of `open`, as in `/proc/PID/fdinfo`.
    pub flags: u32,
    /// Where in the file it stands.
    pub position: u64,
}

pub(super) struct DescriptorLayout {
    table: Integer,
    len: Integer,
    slots: Integer,
    open: Integer,
    close_on_exec: Integer,
    flags: Integer,
    position: Integer,
}

impl DescriptorLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let table = kernel.structure("fdtable")?;
        Ok(Self {
            table: kernel.integer("files_struct.fdt")?,
            len: table.integer("max_fds")?,
            slots: table.integer("fd")?,
            open: table.integer("open_fds")?,
            close_on_exec: table.integer("close_on_exec")?,
            flags: kernel.integer("file.f_flags")?,
            position: kernel.integer("file.f_pos")?,
        })
    }
}

impl Files<'_, '_> {
    /// Standard input, output and error, where they are open. Every table has room for them.
    pub fn streams(&self, descriptors: VirtAddr) -> Result<[Option<File>; 3], ReadError> {
        let (look, layout) = (self.look, &self.layout.descriptors);
        let slots = look.pointer(look.pointer(descriptors, layout.table)?, layout.slots)?;
        let [input, output, error] = [0, 1, 2].map(|number| {
            let file = look.follow(look.slot(slots, number))?;
            (!file.is_null()).then(|| self.file(file)).transpose()
        });
        Ok([input?, output?, error?])
    }

    /// The open descriptors, up to `limit`. One that is damaged spares the others.
    pub fn open_files(&self, descriptors: VirtAddr, limit: usize) -> Walk<OpenFile> {
        let (look, layout) = (self.look, &self.layout.descriptors);
        Walk::gather(|items| {
            let table = look.pointer(descriptors, layout.table)?;
            let len = look.integer(table, layout.len)?;
            if len > MAX_DESCRIPTORS as u64 {
                return Err(Damage::TooLong(MAX_DESCRIPTORS));
            }
            let [slots, open, close_on_exec] =
                [layout.slots, layout.open, layout.close_on_exec].map(|at| look.pointer(table, at));
            let (slots, open, close_on_exec, mut outcome) = (slots?, open?, close_on_exec?, Ok(()));
            let bits = 8 * look.kernel.word();
            for group in 0..len / bits {
                let open = look.long(look.slot(open, group))?;
                self.allowance.spend(1 + open.count_ones() as usize)?;
                for bit in (0..bits).filter(|bit| open >> bit & 1 != 0) {
                    let number = bits * group + bit;
                    let file = look.follow(look.slot(slots, number))?;
                    // A number is taken before its file is opened.
                    if file.is_null() {
                        continue;
                    }
                    if items.len() >= limit {
                        return Err(Damage::TooLong(limit));
                    }
                    let closes = look.long(look.slot(close_on_exec, group))? >> bit & 1 != 0;
                    let read = self.open_file(number as u32, file, closes);
                    outcome = outcome.and(read.map(|open| items.push(open)));
                }
            }
            Ok(outcome?)
        })
    }

    fn open_file(&self, number: u32, file: VirtAddr, closes: bool) -> Result<OpenFile, ReadError> {
        let (look, layout) = (self.look, &self.layout.descriptors);
        Ok(OpenFile {
            number,
            file: self.file(file)?,
            flags: look.integer(file, layout.flags)? as u32 | if closes { O_CLOEXEC } else { 0 },
            position: look.integer(file, layout.position)?,
        })
    }
}
