//! Opens and closes instances.

use std::ffi::{OsStr, OsString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, fs};

use exoscope::internal::bare;
use exoscope::{Architecture, ErrorKind, Guest, OpenOptions, Profile, Vm};

use crate::events::Events;
use crate::failure::{Failure, Outcome, Status, guard, status};
use crate::handles::Handle;
use crate::instance::Instance;
use crate::pointers::{Out, Text, null};

const BY_NAME: u64 = 1 << 0;
const BY_ID: u64 = 1 << 1;
const EVENTS: u64 = 1 << 2;
const BY_UUID: u64 = 1 << 3;
const DOMAIN_WATCH: u64 = 1 << 4;
const WRITES: u64 = 1 << 31;
const CONFIG_JSON_PATH: c_int = 3;
const NO_ID: u64 = !0;
pub const OS_LINUX: c_int = 1;
pub const PAGE_MODE_UNKNOWN: u32 = 1;

/// `vmi_mode_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Xen,
    Kvm,
    File,
}

/// `vmi_init_error_t`.
#[derive(Clone, Copy)]
#[repr(C)]
enum Stage {
    Done = 0,
    Driver = 2,
    Finding = 3,
    Kernel = 5,
    Events = 6,
}

/// The id by which a program knows a guest: Xen's, Proxmox's or libvirt's, or else QEMU's pid.
fn id_of(vm: &Vm) -> Option<u64> {
    let libvirts = || {
        let words = fs::read(format!("/proc/{}/cmdline", vm.pid?))
            .ok()
            .filter(|_| vm.hypervisor == "libvirt")?;
        String::from_utf8_lossy(&words).split_once("/domain-")?.1.split('-').next()?.parse().ok()
    };
    vm.id.as_ref().and_then(|id| id.parse().ok()).or_else(libvirts).or(vm.pid.map(Into::into))
}

/// The target that a program means, how it is reached, and its id. It may not exist.
fn identify(domain: *const c_void, flags: u64, is_file: bool) -> Outcome<(OsString, Mode, u64)> {
    let of_vm = |vm: &Vm, target| {
        (
            target,
            if vm.hypervisor == "xen" { Mode::Xen } else { Mode::Kvm },
            id_of(vm).unwrap_or(NO_ID),
        )
    };
    let vms = if is_file { Vec::new() } else { exoscope::vms() };
    if domain.is_null() {
        return Err(null());
    }
    match flags & (BY_NAME | BY_ID | BY_UUID) {
        BY_NAME | BY_UUID => {}
        BY_ID => {
            let id = unsafe { domain.cast::<u64>().read_unaligned() };
            return match Vec::from_iter(vms.iter().filter(|vm| id_of(vm) == Some(id)))[..] {
                [vm] => Ok(of_vm(vm, vm.target.clone().into())),
                ref all => Err(Failure::loud(format!(
                    "{} running guests have the id {id}; give a name",
                    all.len()
                ))),
            };
        }
        _ => {
            return Err(Failure::loud(
                "give one of VMI_INIT_DOMAINNAME, VMI_INIT_DOMAINID and VMI_INIT_DOMAINUUID",
            ));
        }
    }
    let target = OsStr::from_bytes(Text(domain.cast()).bytes()?);
    let text = target.to_string_lossy();
    let (scheme, name) = text
        .split_once(':')
        .filter(|parts| ["qmp", "pid", "libvirt", "xen"].contains(&parts.0))
        .unwrap_or(("", &text));
    let is_it = |vm: &&Vm| {
        vm.target == text
            || vm.name == name
            || vm.id.as_deref() == Some(name)
            || vm.uuid.as_ref().is_some_and(|uuid| uuid.eq_ignore_ascii_case(name))
    };
    Ok(match (vms.iter().find(is_it), scheme) {
        // With a slash, a file comes before a guest of that name.
        _ if is_file => (Path::new(".").join(target).into(), Mode::File, NO_ID),
        (Some(vm), _) => of_vm(vm, target.into()),
        (None, "") => (target.into(), Mode::File, NO_ID),
        (None, "xen") => (target.into(), Mode::Xen, NO_ID),
        (None, _) => (target.into(), Mode::Kvm, NO_ID),
    })
}

fn open_guest(target: &OsStr, profile: Option<&OsStr>) -> Outcome<Guest> {
    let mut options = OpenOptions::default();
    let open = |path: &OsStr| {
        Profile::open(path).map_err(|error| {
            Failure::loud(format!("cannot use the profile {}: {error}", path.display()))
        })
    };
    options.profile = profile.map(open).transpose()?;
    Ok(Guest::open_with(target, &options, |_, _| {})?)
}

fn open(domain: *const c_void, flags: u64, is_file: bool, stage: &mut Stage) -> Outcome<Instance> {
    if flags & DOMAIN_WATCH != 0 {
        return Err(Failure::loud("VMI_INIT_DOMAINWATCH is not supported"));
    }
    *stage = Stage::Finding;
    let (target, mode, id) = identify(domain, flags, is_file)?;
    let profile = env::var_os("EXOSCOPE_PROFILE").filter(|path| !path.is_empty());
    let mut guest = open_guest(&target, profile.as_deref()).inspect_err(|failure| {
        *stage = match failure.kind() {
            Some(ErrorKind::NotFound | ErrorKind::Gone) => Stage::Finding,
            Some(ErrorKind::PermissionDenied | ErrorKind::BadTarget) => Stage::Driver,
            _ => Stage::Kernel,
        }
    })?;
    *stage = Stage::Kernel;
    let info = guest.info()?;
    let page_mode = match (info.architecture, info.paging_levels) {
        (Architecture::X86, 2) => 2,
        (Architecture::X86, _) => 3,
        (Architecture::X86_64, _) => 4,
        _ => 6,
    };
    *stage = Stage::Events;
    let control = (flags & EVENTS != 0).then(|| bare::control(&mut guest, true)).transpose()?;
    Ok(Instance {
        guest,
        target,
        mode,
        id,
        architecture: info.architecture,
        page_mode,
        paging_levels: info.paging_levels,
        may_write: flags & WRITES != 0
            || env::var_os("EXOSCOPE_ALLOW_WRITES").is_some_and(|value| value == "1"),
        events: control.is_some().then(Default::default),
        control,
        names: Default::default(),
        pauses: Default::default(),
    })
}

/// Offsets and a System.map are of no use here, but a symbol table serves a kernel that needs one.
fn configure(instance: &mut Instance, mode: c_int, config: Text) -> Outcome {
    if mode == CONFIG_JSON_PATH && !bare::is_described(&instance.guest) {
        instance.guest = open_guest(&instance.target, Some(OsStr::from_bytes(config.bytes()?)))?;
    }
    Ok(())
}

fn start(
    vmi: &Out<Handle>,
    error: &Out<Stage>,
    open: impl FnOnce(&mut Stage) -> Outcome<Instance>,
) -> Status {
    let mut stage = Stage::Driver;
    let outcome = guard(|| {
        vmi.put(Handle::NULL)?;
        vmi.put(open(&mut stage).and_then(Handle::new).map_err(Failure::printed)?)
    });
    error.offer(outcome.map_or(stage, |()| Stage::Done));
    status(outcome)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_init(
    vmi: Out<Handle>,
    mode: c_int,
    domain: *const c_void,
    flags: u64,
    _: *mut c_void,
    error: Out<Stage>,
) -> Status {
    start(&vmi, &error, |stage| match mode {
        0..=2 => open(domain, flags, mode == Mode::File as c_int, stage),
        _ => Err(Failure::loud("only VMI_XEN, VMI_KVM and VMI_FILE are supported")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_init_complete(
    vmi: Out<Handle>,
    domain: *const c_void,
    flags: u64,
    _: *mut c_void,
    config_mode: c_int,
    config: Text,
    error: Out<Stage>,
) -> Status {
    start(&vmi, &error, |stage| {
        let mut instance = open(domain, flags, false, stage)?;
        *stage = Stage::Kernel;
        configure(&mut instance, config_mode, config).map(|()| instance)
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_init_paging(vmi: Handle, _: u64) -> u32 {
    vmi.call(|instance| Ok(instance.page_mode)).unwrap_or(PAGE_MODE_UNKNOWN)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_init_os(
    vmi: Handle,
    config_mode: c_int,
    config: Text,
    error: Out<Stage>,
) -> c_int {
    let outcome = vmi.call(|instance| configure(instance, config_mode, config));
    error.offer(outcome.map_or(Stage::Kernel, |()| Stage::Done));
    outcome.map_or(0, |()| OS_LINUX)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_access_mode(
    vmi: Handle,
    domain: *const c_void,
    flags: u64,
    _: *mut c_void,
    mode: Out<c_int>,
) -> Status {
    if vmi != Handle::NULL {
        return vmi.status(|instance| mode.put(instance.mode as c_int));
    }
    status(guard(|| match identify(domain, flags, false)? {
        (path, Mode::File, _) if !Path::new(&path).exists() => Err(Failure::loud(format!(
            "there is no running guest or file {}; `exoscope vms` lists the guests",
            path.display()
        ))),
        (_, found, _) => mode.put(found as c_int),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_destroy(vmi: Handle) -> Status {
    status(guard(|| {
        if vmi.with(|instance| Ok(instance.events.as_ref().is_some_and(Events::is_in_callback)))? {
            return Err(Failure::loud(
                "an instance cannot be destroyed while one of its callbacks runs",
            ));
        }
        vmi.take()?.close()
    }))
}
