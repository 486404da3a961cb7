use exoscope_memory::{AddressSpace, PAGE_SIZE, ReadError, ReadPlan, Record, VirtAddr};
use exoscope_types::Integer;

use crate::{GuestText, Kernel};

/// One look at a running kernel. Nothing that it caches outlives it.
pub struct Look<'a> {
    /// The kernel.
    pub kernel: &'a Kernel,
    /// The kernel's address space.
    pub space: AddressSpace<'a>,
}

impl Look<'_> {
    /// Whether something has overwritten what each boot overwrites, so that this kernel may be dead.
    pub fn may_be_superseded(&self) -> bool {
        self.kernel.anchor.is_some_and(|(at, value)| self.space.view().word(at) != Ok(value))
    }

    /// Whether a read failed only because the source lacks some of the guest's RAM.
    pub fn is_cut_off(&self, error: ReadError) -> bool {
        (self.kernel.missing_ram > 0 || self.kernel.is_filtered)
            && matches!(error, ReadError::Absent(_))
    }

    /// Does a job that shares no cached byte with this look, and whose reads stay out of its plan.
    pub fn afresh<T>(&self, plan: &mut ReadPlan, job: impl FnOnce(&Look<'_>) -> T) -> T {
        let space = AddressSpace::new(self.space.view().afresh(plan), self.kernel.page_tables);
        job(&Look { kernel: self.kernel, space })
    }

    /// An unsigned member of a record.
    #[inline(always)]
    pub(crate) fn field(&self, record: &Record<'_, '_>, member: Integer) -> Result<u64, ReadError> {
        match member.size {
            8 => record.word(member.offset),
            4 => record.word::<u32>(member.offset).map(u64::from),
            _ => self.narrow(record.address + member.offset, member.size),
        }
    }

    /// An unsigned member of the structure at `base`.
    #[inline(always)]
    pub(crate) fn integer(&self, base: VirtAddr, member: Integer) -> Result<u64, ReadError> {
        let at = base + member.offset;
        match member.size {
            8 => self.space.word(at),
            4 => self.space.word::<u32>(at).map(u64::from),
            _ => self.narrow(at, member.size),
        }
    }

    /// A signed member of the structure at `base`.
    pub(crate) fn signed(&self, base: VirtAddr, member: Integer) -> Result<i64, ReadError> {
        let unused = 64 - 8 * u32::from(member.size);
        Ok((self.integer(base, member)? << unused) as i64 >> unused)
    }

    /// A pointer member of the structure at `base`.
    #[inline(always)]
    pub(crate) fn pointer(&self, base: VirtAddr, member: Integer) -> Result<VirtAddr, ReadError> {
        self.integer(base, member).map(VirtAddr)
    }

    /// The pointer at an address.
    #[inline]
    pub fn follow(&self, at: VirtAddr) -> Result<VirtAddr, ReadError> {
        self.long(at).map(VirtAddr)
    }

    /// The `unsigned long` at an address.
    #[inline]
    pub(crate) fn long(&self, at: VirtAddr) -> Result<u64, ReadError> {
        if self.kernel.word() == 8 {
            self.space.word(at)
        } else {
            self.space.word::<u32>(at).map(u64::from)
        }
    }

    /// Where a pointer of an array lies.
    #[inline]
    pub(crate) fn slot(&self, array: VirtAddr, index: u64) -> VirtAddr {
        array + self.kernel.word() * index
    }

    /// The first pointers of an array. The caller bounds their number.
    pub(crate) fn pointers(&self, array: VirtAddr, count: u64) -> Result<Vec<VirtAddr>, ReadError> {
        let mut bytes = vec![0; (count * self.kernel.word()) as usize];
        self.space.read(array, &mut bytes)?;
        Ok(bytes
            .chunks(self.kernel.word() as usize)
            .map(|word| VirtAddr(little_endian(word)))
            .collect())
    }

    /// A string of at most `limit` bytes, which may end just before a page that is not mapped.
    pub(crate) fn text(&self, at: VirtAddr, limit: usize) -> Result<GuestText, ReadError> {
        let mut bytes = vec![0; limit];
        let (first, second) =
            bytes.split_at_mut(limit.min((PAGE_SIZE - at.page_offset()) as usize));
        self.space.read(at, first)?;
        if !first.contains(&0) {
            self.space.read(at + first.len() as u64, second)?;
        }
        Ok(GuestText::from_c(&bytes))
    }

    fn narrow(&self, at: VirtAddr, size: u8) -> Result<u64, ReadError> {
        if size == 2 {
            self.space.word::<u16>(at).map(u64::from)
        } else {
            self.space.word::<u8>(at).map(u64::from)
        }
    }
}

/// The integer that these bytes are, of which there are at most eight.
#[inline]
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}
