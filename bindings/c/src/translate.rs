//! Addresses, symbols and offsets.

use std::ffi::{CString, c_char};

use exoscope::internal::bare::{self, Descent};
use exoscope::{Architecture, Space};

use crate::access::{AccessContext, space_of};
use crate::failure::{Failure, Outcome, Status};
use crate::handles::Handle;
use crate::instance::Instance;
use crate::pointers::{In, Out, Text};

/// `page_info_t`.
#[derive(Default)]
#[repr(C)]
struct PageInfo {
    virtual_address: u64,
    physical: u64,
    nested_address: u64,
    size: u32,
    nested_size: u32,
    table: u64,
    page_mode: u32,
    nested_table: u64,
    nested_page_mode: u32,
    entries: [u64; 9],
}

impl Instance {
    fn translate(&mut self, space: Space, address: u64) -> Outcome<u64> {
        if self.events.is_none() {
            return Ok(self.guest.translate(space, address)?);
        }
        self.descend(space, address).map(|descent| descent.at.0)
    }

    fn descend(&mut self, space: Space, address: u64) -> Outcome<Descent> {
        let descent = bare::descend(&mut self.guest, space, address)?;
        self.events.iter_mut().for_each(|events| events.note_translation(address, &descent));
        Ok(descent)
    }

    /// Each entry's place and value. Those of x86 are listed from the last level up, after a spare word.
    fn entries(&self, descent: &Descent) -> [u64; 9] {
        let (levels, mut words) = (usize::from(self.paging_levels), [0; 9]);
        // There is no room for a fifth level.
        for (level, &(place, value)) in
            (0..levels).rev().zip(&descent.entries).filter(|(level, _)| *level < 4)
        {
            let index = if self.architecture == Architecture::Arm64 {
                6 - 2 * level
            } else {
                1 + 2 * level
            };
            words[index..index + 2].copy_from_slice(&[place.0, value]);
        }
        words
    }
}

#[unsafe(no_mangle)]
extern "C" fn vmi_translate_kv2p(vmi: Handle, address: u64, physical: Out<u64>) -> Status {
    vmi.status(|instance| physical.put(instance.translate(Space::Kernel, address)?))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_translate_uv2p(
    vmi: Handle,
    address: u64,
    pid: i32,
    physical: Out<u64>,
) -> Status {
    vmi.status(|instance| physical.put(instance.translate(space_of(pid)?, address)?))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_pagetable_lookup(
    vmi: Handle,
    table: u64,
    address: u64,
    physical: Out<u64>,
) -> Status {
    vmi.status(|instance| physical.put(instance.translate(Space::Tables(table), address)?))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_pagetable_lookup_extended(
    vmi: Handle,
    table: u64,
    address: u64,
    info: Out<PageInfo>,
) -> Status {
    vmi.status(|instance| {
        let descent = instance.descend(Space::Tables(table), address)?;
        info.put(PageInfo {
            virtual_address: address,
            physical: descent.at.0,
            size: descent.page_size.try_into().unwrap_or(0),
            table,
            page_mode: instance.page_mode,
            entries: instance.entries(&descent),
            ..PageInfo::default()
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_translate_ksym2v(vmi: Handle, symbol: Text, address: Out<u64>) -> Status {
    vmi.status(|instance| address.put(instance.by_symbol(symbol)?.1))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_translate_v2ksym(
    vmi: Handle,
    _: In<AccessContext>,
    address: u64,
) -> *const c_char {
    let name = vmi.call(|instance| {
        let symbol = instance.guest.symbol_at(address)?.filter(|symbol| symbol.address == address);
        let name =
            symbol.ok_or_else(|| Failure::quiet(format!("no symbol starts at {address:#x}")))?.name;
        let copy = || CString::new(name.as_bytes()).unwrap_or_default();
        Ok(instance.names.entry(name.as_bytes().into()).or_insert_with(copy).as_ptr())
    });
    name.unwrap_or(std::ptr::null())
}

#[unsafe(no_mangle)]
extern "C" fn vmi_pid_to_dtb(vmi: Handle, pid: i32, table: Out<u64>) -> Status {
    vmi.status(|instance| table.put(instance.guest.page_table(space_of(pid)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_dtb_to_pid(vmi: Handle, table: u64, pid: Out<u32>) -> Status {
    vmi.status(|instance| {
        let is_kernels = instance.guest.page_table(Space::Tables(table))?
            == instance.guest.page_table(Space::Kernel)?;
        let owner = if is_kernels { Some(0) } else { instance.guest.owner_of_page_table(table)? };
        pid.put(owner.ok_or_else(|| {
            Failure::quiet(format!("no process has its page table at {table:#x}"))
        })?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_offset(vmi: Handle, name: Text, value: Out<u64>) -> Status {
    vmi.status(|Instance { guest, .. }| {
        value.put(match &*name.get()? {
            "linux_tasks" => guest.offset_of("task_struct", "tasks"),
            "linux_mm" => guest.offset_of("task_struct", "mm"),
            "linux_pid" => guest.offset_of("task_struct", "pid"),
            "linux_name" => guest.offset_of("task_struct", "comm"),
            "linux_pgd" => guest.offset_of("mm_struct", "pgd"),
            "linux_kaslr" => guest.kaslr_offset(),
            "linux_init_task" => guest.symbol("init_task"),
            "kpgd" => guest.page_table(Space::Kernel),
            other => return Err(Failure::quiet(format!("Linux has no offset named {other}"))),
        }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_kernel_struct_offset(
    vmi: Handle,
    structure: Text,
    member: Text,
    offset: Out<u64>,
) -> Status {
    vmi.status(|instance| offset.put(instance.guest.offset_of(&structure.get()?, &member.get()?)?))
}
