//! The `vmi_read` and `vmi_print_hex` families.

use std::ffi::{CString, c_char, c_ulong};
use std::ptr::null_mut;

use exoscope::internal::bare::PhysAddr;

use crate::access::{AccessContext, Place, pages};
use crate::failure::{Failure, Outcome, Status, guard};
use crate::handles::Handle;
use crate::instance::Instance;
use crate::pointers::{Buffer, In, Out, Text, terminated};

/// A longer string is an error. Linux allows an argument of a program 128 KiB.
const MAX_STRING: usize = 1 << 20;
/// Most strings are the names of tasks.
const SHORT_STRING: usize = 16;
const HEX_COLUMNS: usize = 16;

impl Instance {
    #[inline(always)]
    fn fill(&mut self, (space, address): Place, into: &mut [u8]) -> Outcome {
        self.guest.read(space, address, into)?;
        self.show_breakpoints((space, address), into)
    }

    #[inline(always)]
    fn show_breakpoints(&mut self, (space, address): Place, bytes: &mut [u8]) -> Outcome {
        if let Some(control) = self.control.as_ref().filter(|control| control.has_breakpoints()) {
            for (at, part) in pages(address, bytes.len()) {
                control.show(PhysAddr(self.guest.translate(space, at)?), &mut bytes[part]);
            }
        }
        Ok(())
    }

    fn bytes(&mut self, (space, address): Place, into: &mut [u8], count: &Out<usize>) -> Outcome {
        let done = self.guest.read_some(space, address, into)?;
        count.offer(done);
        self.show_breakpoints((space, address), &mut into[..done])?;
        // This one says what has stopped it.
        if done < into.len() {
            self.fill((space, address.wrapping_add(done as u64)), &mut into[done..])
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    fn integer<const SIZE: usize>(&mut self, place: Place) -> Outcome<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        self.fill(place, &mut bytes).map(|()| bytes)
    }

    #[inline(always)]
    fn address(&mut self, place: Place) -> Outcome<u64> {
        match self.architecture.pointer_size() {
            8 => self.integer(place).map(u64::from_le_bytes),
            _ => self.integer(place).map(u32::from_le_bytes).map(Into::into),
        }
    }

    #[inline(always)]
    fn string(&mut self, (space, address): Place) -> Outcome<*mut c_char> {
        let mut short = [0; SHORT_STRING];
        let len = self.guest.read_some(space, address, &mut short)?;
        match short[..len].iter().position(|&byte| byte == 0) {
            Some(end) => terminated(&short[..end]),
            None => self.long_string((space, address)),
        }
    }

    /// Characters of any width, up to one that is zero.
    #[inline(never)]
    fn long_string<T: Default>(&mut self, (space, address): Place) -> Outcome<*mut T> {
        let (mut bytes, width) = (Vec::new(), size_of::<T>());
        for (at, part) in pages(address, MAX_STRING) {
            bytes.resize(part.end, 0);
            self.guest.read(space, at, &mut bytes[part.clone()])?;
            let start = part.start - part.start % width;
            if let Some(index) = bytes[start..]
                .chunks_exact(width)
                .position(|letter| letter.iter().all(|&byte| byte == 0))
            {
                return terminated(&bytes[..start + index * width]);
            }
        }
        Err(Failure::quiet(format!(
            "the string at {address:#x} exceeds the limit of {MAX_STRING} bytes"
        )))
    }

    fn print(&mut self, (space, address): Place, len: usize) -> Outcome {
        let mut line = [0; HEX_COLUMNS];
        (0..len).step_by(HEX_COLUMNS).try_for_each(|offset| {
            let line = &mut line[..HEX_COLUMNS.min(len - offset)];
            self.fill((space, address.wrapping_add(offset as u64)), line)
                .map(|()| print_line(offset, line))
        })
    }
}

/// It goes through C's own buffer, so that it keeps its place among the program's lines.
fn print_line(offset: usize, bytes: &[u8]) {
    let digits: String = bytes.iter().map(|byte| format!("{byte:02x} ")).collect();
    let letters: String = bytes
        .iter()
        .map(|&byte| if matches!(byte, b' '..=b'~') { byte.into() } else { '.' })
        .collect();
    let line = CString::new(format!("{offset:08x}|  {digits:48} |{letters}|")).unwrap_or_default();
    unsafe { libc::puts(line.as_ptr()) };
}

#[unsafe(no_mangle)]
extern "C" fn vmi_print_hex(data: Buffer, len: c_ulong) {
    guard(|| {
        let lines = data.contents(len as usize)?.chunks(HEX_COLUMNS);
        lines.enumerate().for_each(|(index, line)| print_line(index * HEX_COLUMNS, line));
        Ok(())
    });
}

/// The functions for one way to name a place.
macro_rules! family {
    (
        $locate:ident $arguments:tt: $bytes:ident, [$($integer:ident: $size:literal),*], $address:ident,
        $string:ident, [$($wide:ident)?], [$($print:ident)?]
    ) => {
        family!(@bytes $locate $arguments $bytes);
        $(family!(@value $locate $arguments $integer, [u8; $size], integer);)*
        family!(@value $locate $arguments $address, u64, address);
        family!(@string $locate $arguments $string, c_char, string);
        $(family!(@string $locate $arguments $wide, u16, long_string);)?
        $(family!(@print $locate $arguments $print);)?
    };
    (@bytes $locate:ident ($($argument:ident: $type:ty),*) $name:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(vmi: Handle, $($argument: $type,)* len: usize, into: Buffer, count: Out<usize>) -> Status {
            count.offer(0);
            vmi.status(|instance| {
                let place = instance.$locate($($argument),*)?;
                instance.bytes(place, into.to_fill(len)?, &count)
            })
        }
    };
    (@value $locate:ident ($($argument:ident: $type:ty),*) $name:ident, $value:ty, $read:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(vmi: Handle, $($argument: $type,)* value: Out<$value>) -> Status {
            vmi.status(#[inline(always)] |instance| {
                let place = instance.$locate($($argument),*)?;
                value.put(instance.$read(place)?)
            })
        }
    };
    (@string $locate:ident ($($argument:ident: $type:ty),*) $name:ident, $letter:ty, $read:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(vmi: Handle, $($argument: $type),*) -> *mut $letter {
            let string = vmi.call(#[inline(always)] |instance| {
                let place = instance.$locate($($argument),*)?;
                instance.$read(place)
            });
            string.unwrap_or(null_mut())
        }
    };
    (@print $locate:ident ($($argument:ident: $type:ty),*) $name:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(vmi: Handle, $($argument: $type,)* len: usize) {
            vmi.call(|instance| {
                let place = instance.$locate($($argument),*);
                place.and_then(|place| instance.print(place, len)).map_err(Failure::printed)
            });
        }
    };
}

family!(by_context(context: In<AccessContext>): vmi_read,
    [vmi_read_8: 1, vmi_read_16: 2, vmi_read_32: 4, vmi_read_64: 8],
    vmi_read_addr, vmi_read_str, [vmi_read_wstr], []);
family!(by_symbol(symbol: Text): vmi_read_ksym,
    [vmi_read_8_ksym: 1, vmi_read_16_ksym: 2, vmi_read_32_ksym: 4, vmi_read_64_ksym: 8],
    vmi_read_addr_ksym, vmi_read_str_ksym, [], [vmi_print_hex_ksym]);
family!(by_va(address: u64, pid: i32): vmi_read_va,
    [vmi_read_8_va: 1, vmi_read_16_va: 2, vmi_read_32_va: 4, vmi_read_64_va: 8],
    vmi_read_addr_va, vmi_read_str_va, [vmi_read_wstr_va], [vmi_print_hex_va]);
family!(by_pa(address: u64): vmi_read_pa,
    [vmi_read_8_pa: 1, vmi_read_16_pa: 2, vmi_read_32_pa: 4, vmi_read_64_pa: 8],
    vmi_read_addr_pa, vmi_read_str_pa, [vmi_read_wstr_pa], [vmi_print_hex_pa]);
