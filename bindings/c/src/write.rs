//! The `vmi_write` family.

use exoscope::Space;
use exoscope::internal::bare::{self, PhysAddr, Role, VirtAddr};

use crate::access::{AccessContext, PAGE, Place, pages};
use crate::failure::{Outcome, Status};
use crate::handles::Handle;
use crate::instance::Instance;
use crate::pointers::{Buffer, In, Out, Text};

impl Instance {
    fn write(
        &mut self,
        (space, address): Place,
        bytes: &[u8],
        mut progress: impl FnMut(usize),
    ) -> Outcome {
        self.ensure_may_write()?;
        for (at, part) in pages(address, bytes.len()) {
            let (physical, role) = self.role(space, at)?;
            let old = &mut [0; PAGE as usize][..part.len()];
            // This also keeps writes away from devices.
            self.guest.read(Space::Physical, physical.0, old)?;
            self.control()?.write(physical, role, old, &bytes[part.clone()])?;
            progress(part.end);
        }
        Ok(())
    }

    fn role(&mut self, space: Space, at: u64) -> Outcome<(PhysAddr, Role)> {
        if space == Space::Physical {
            let page = self.events.as_ref().and_then(|events| events.role_of_page(at / PAGE));
            let role = match page {
                Some(Role::Code(start)) => Role::Code(start + at % PAGE),
                role => role.unwrap_or(Role::Unknown),
            };
            return Ok((PhysAddr(at), role));
        }
        let descent = bare::descend(&mut self.guest, space, at)?;
        Ok((descent.at, if descent.is_executable { Role::Code(VirtAddr(at)) } else { Role::Data }))
    }
}

/// The functions for one way to name a place.
macro_rules! family {
    ($locate:ident $arguments:tt: $bytes:ident, [$($integer:ident: $size:literal),*], $address:ident) => {
        family!(@bytes $locate $arguments $bytes);
        $(family!(@value $locate $arguments $integer, $size, |_| $size);)*
        family!(@value $locate $arguments $address, 8, |instance| instance.architecture.pointer_size() as usize);
    };
    (@bytes $locate:ident ($($argument:ident: $type:ty),*) $name:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(vmi: Handle, $($argument: $type,)* len: usize, bytes: Buffer, count: Out<usize>) -> Status {
            count.offer(0);
            vmi.status(|instance| {
                let place = instance.$locate($($argument),*)?;
                instance.write(place, bytes.contents(len)?, |done| count.offer(done))
            })
        }
    };
    (@value $locate:ident ($($argument:ident: $type:ty),*) $name:ident, $size:literal, $len:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(vmi: Handle, $($argument: $type,)* value: In<[u8; $size]>) -> Status {
            let len: fn(&Instance) -> usize = $len;
            vmi.status(|instance| {
                let (place, len) = (instance.$locate($($argument),*)?, len(instance));
                instance.write(place, &value.get()?[..len], |_| {})
            })
        }
    };
}

family!(by_context(context: In<AccessContext>): vmi_write,
    [vmi_write_8: 1, vmi_write_16: 2, vmi_write_32: 4, vmi_write_64: 8], vmi_write_addr);
family!(by_symbol(symbol: Text): vmi_write_ksym,
    [vmi_write_8_ksym: 1, vmi_write_16_ksym: 2, vmi_write_32_ksym: 4, vmi_write_64_ksym: 8], vmi_write_addr_ksym);
family!(by_va(address: u64, pid: i32): vmi_write_va,
    [vmi_write_8_va: 1, vmi_write_16_va: 2, vmi_write_32_va: 4, vmi_write_64_va: 8], vmi_write_addr_va);
family!(by_pa(address: u64): vmi_write_pa,
    [vmi_write_8_pa: 1, vmi_write_16_pa: 2, vmi_write_32_pa: 4, vmi_write_64_pa: 8], vmi_write_addr_pa);
