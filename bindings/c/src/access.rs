//! The four ways in which a program names a place.

use exoscope::Space;

use crate::failure::{Failure, Outcome};
use crate::instance::Instance;
use crate::pointers::{In, Text};

pub const PAGE: u64 = 4096;

/// `access_context_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AccessContext {
    version: u32,
    _padding: u32,
    page_mode: u32,
    _nested_page_mode: u32,
    nested_table: u64,
    mechanism: u32,
    /// Or a symbol's name.
    address: u64,
    /// Or a process id, in its first half.
    table: u64,
}

pub type Place = (Space, u64);

#[inline(always)]
pub fn space_of(pid: i32) -> Outcome<Space> {
    match u32::try_from(pid) {
        Ok(0) => Ok(Space::Kernel),
        Ok(pid) => Ok(Space::Process(pid)),
        Err(_) => Err(Failure::quiet("no process has a negative id")),
    }
}

impl Instance {
    #[inline(always)]
    pub fn by_va(&mut self, address: u64, pid: i32) -> Outcome<Place> {
        Ok((space_of(pid)?, address))
    }

    #[inline(always)]
    pub fn by_pa(&mut self, address: u64) -> Outcome<Place> {
        Ok((Space::Physical, address))
    }

    pub fn by_symbol(&mut self, symbol: Text) -> Outcome<Place> {
        Ok((Space::Kernel, self.guest.symbol(&symbol.get()?)?))
    }

    #[inline(always)]
    pub fn by_context(&mut self, context: In<AccessContext>) -> Outcome<Place> {
        let AccessContext { version, page_mode, nested_table, mechanism, address, table, .. } =
            context.get()?;
        // Before LibVMI 0.14 it had no version, so older sources leave that zero.
        if version > 1 || nested_table != 0 || ![0, self.page_mode].contains(&page_mode) {
            return Err(Failure::loud(
                "an access context may have neither nested paging, another page mode, nor a version past 1",
            ));
        }
        match mechanism {
            0 => self.by_pa(address),
            1 => Ok((Space::Tables(table), address)),
            2 => self.by_va(address, table as i32),
            3 => self.by_symbol(Text(address as _)),
            _ => Err(Failure::loud("the access context has an unknown mechanism")),
        }
    }
}

/// Each part of some bytes that lies in one page: its address, and its place among them.
pub fn pages(start: u64, len: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>)> {
    let part = move |done: usize| {
        let at = start.wrapping_add(done as u64);
        (done < len).then(|| (at, done..len.min(done + (PAGE - at % PAGE) as usize)))
    };
    std::iter::successors(part(0), move |(_, last)| part(last.end))
}
