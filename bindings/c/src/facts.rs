//! What an instance says of its guest.

use std::ffi::{c_char, c_int, c_uint, c_ulong};

use exoscope::internal::bare::{self, Run};

use crate::failure::{Failure, Outcome, Status};
use crate::handles::Handle;
use crate::init::{OS_LINUX, PAGE_MODE_UNKNOWN};
use crate::instance::Instance;
use crate::pointers::{Out, terminated};

impl Instance {
    /// Where the source does not say, the kernel's own count stands in.
    pub fn vcpu_count(&mut self) -> Outcome<u32> {
        if let Some(last) = self.guest.registers().ok().and_then(|mut all| all.pop()) {
            return Ok(last.vcpu() + 1);
        }
        let anything = self.guest.object("void", 0)?;
        Ok(self.guest.per_cpu(anything)?.len() as u32)
    }
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_library_arch() -> c_int {
    if cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_name(vmi: Handle) -> *mut c_char {
    vmi.call(|instance| terminated(instance.guest.name().as_bytes()))
        .unwrap_or(std::ptr::null_mut())
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_vmid(vmi: Handle) -> u64 {
    vmi.call(|instance| Ok(instance.id)).unwrap_or(!0)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_page_mode(vmi: Handle, _: c_ulong) -> u32 {
    vmi.call(|instance| Ok(instance.page_mode)).unwrap_or(PAGE_MODE_UNKNOWN)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_address_width(vmi: Handle) -> u8 {
    vmi.call(|instance| Ok(instance.architecture.pointer_size() as u8)).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_ostype(vmi: Handle) -> c_int {
    vmi.call(|_| Ok(OS_LINUX)).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_memsize(vmi: Handle) -> u64 {
    vmi.call(|instance| Ok(bare::memory(&instance.guest).size())).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_max_physical_address(vmi: Handle) -> u64 {
    vmi.call(|instance| Ok(instance.guest.ram().pop().map_or(0, |last| last.end))).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_num_vcpus(vmi: Handle) -> c_uint {
    vmi.call(Instance::vcpu_count).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_domain_status(vmi: Handle, bits: Out<c_uint>) -> Status {
    vmi.status(|instance| {
        let run = bare::run(&instance.guest)
            .ok_or_else(|| Failure::quiet("its source does not say whether it runs"))?;
        bits.put(match run {
            Run::Suspended | Run::Rebooting | Run::Crashed | Run::PoweredOff => 1 << 1,
            Run::Unstarted | Run::Paused => 1 << 2,
            Run::Idle => 1 << 3,
            Run::Running => 1 << 4,
        })
    })
}
