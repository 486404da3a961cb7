//! The machine that is measured, and the methods.

use anyhow::{Context, Result};
use exoscope_lab::ooh::{Kit, serve};
use exoscope_lab::xen::{Config, Dom0, Domain, Epml, GuestType, Host, Job, Processor, Release};
use exoscope_lab::{Kernel, Shell};

use crate::sizes::Sizes;

/// Each row's name, and libooh's for the method.
const METHODS: [(&str, &str); 5] = [
    ("soft-dirty", "soft-dirty"),
    ("userfaultfd", "userfaultfd"),
    ("PAGEMAP_SCAN", "pagemap-scan"),
    ("EPML", "epml"),
    ("SPML", "spml"),
];

/// Bochs's clock, as the lab sets it.
const NANOSECONDS_PER_INSTRUCTION: f64 = 10.0;

pub struct Rig {
    pub kit: Kit,
    pub processor: Processor,
    pub sizes: Sizes,
    pub has_epml: bool,
}

/// A guest with the module, and its service.
pub struct Served<'a> {
    _service: Job<'a>,
    pub guest: Domain<'a>,
}

impl Rig {
    pub fn boot(&self) -> Result<Dom0> {
        let guest_mib = self.sizes.host_mib();
        let epml = if self.has_epml { Epml::WHOLE } else { Epml::default() };
        Host { processor: self.processor, guest_mib, epml, ..self.kit.host(Release::V4_17)? }.boot()
    }

    pub fn methods(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        METHODS.into_iter().filter(|&(_, method)| self.has_epml || method != "epml")
    }

    pub fn guest<'a>(&self, dom0: &'a Dom0, name: &str, mib: u64) -> Result<Served<'a>> {
        let mut guest = dom0.create(&Config {
            name: name.into(),
            mib,
            settings: if self.has_epml { Epml::ALLOW } else { "" }.into(),
            ..Config::new(GuestType::Pvh, Kernel::V6_12)
        })?;
        guest.wait_without_limit();
        // Only large guests get huge pages by themselves, which would make the sizes unlike.
        guest.run("mount -t tmpfs -o size=90% tmpfs /tmp && ip link set lo up && insmod /fixtures/ooh.ko && \
                   echo never >/sys/kernel/mm/transparent_hugepage/enabled")?;
        if self.has_epml {
            guest.run("insmod /fixtures/epml.ko")?;
        }
        Ok(Served { _service: serve(dom0, name, 1)?.0, guest })
    }

    pub fn description(&self) -> &'static str {
        match self.processor {
            Processor::Intel if self.has_epml => {
                "Emulated: Xen 4.17 on Bochs, both patched for EPML, and Linux 6.12. One processor runs the guests, dom0 and Xen.\n\
                 Its clock counts instructions, 100,000 to the millisecond, so a fault or an exit costs only its code,\n\
                 and a miss in a TLB or the processor's store to a log costs nothing."
            }
            Processor::Intel => {
                "Emulated: Xen 4.17 on Bochs, with PML, and Linux 6.12. One processor runs the guests, dom0 and Xen.\n\
                 Its clock counts instructions, 100,000 to the millisecond, so a fault or an exit costs only its code."
            }
            Processor::Amd => {
                "Emulated: Xen 4.17 on QEMU, and Linux 6.12. There is no PML, so Xen takes a fault for each dirty page.\n\
                 Times are those of the emulator, and noisy."
            }
        }
    }

    /// The unit of the smallest costs, and how many nanoseconds it has.
    pub fn fine_unit(&self) -> (&'static str, f64) {
        match self.processor {
            Processor::Intel => ("instructions", NANOSECONDS_PER_INSTRUCTION),
            Processor::Amd => ("nanoseconds", 1.0),
        }
    }
}

/// The figures on a command's last line.
pub fn numbers<const N: usize>(guest: &Shell, command: &str) -> Result<[u64; N]> {
    parse(guest.run(command)?.lines().last().unwrap_or_default()).context(command.to_owned())
}

pub fn parse<const N: usize>(line: &str) -> Result<[u64; N]> {
    let numbers: Option<Vec<u64>> = line.split(' ').map(|word| word.parse().ok()).collect();
    numbers
        .and_then(|numbers| numbers.try_into().ok())
        .with_context(|| format!("the guest said: {line}"))
}
