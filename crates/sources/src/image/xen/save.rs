//! `xl save`: the guest's configuration, then libxl's stream of records, which holds libxc's.
//!
//! A PV guest's page tables have been rewritten to name its own frames.

use std::sync::Arc;

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{PAGE_SIZE, VirtAddr};

use super::{CONTEXT, from_context, narrow_guest};
use crate::OpenError;
use crate::image::pass::Pass;
use crate::image::scattered::{Place, Scattered};
use crate::image::store::{Bytes, Fields};
use crate::image::{Image, MAX_RAM, Progress, absurd, damaged};

pub const MAGIC: &[u8] = b"Xen saved domain, xl format\n \0 \r";
const MAX_RECORD: u64 = 128 << 20;
const MAX_VCPUS: usize = 8192;
const PV: u64 = 1;
const LIBXC_STREAM: u64 = 1;

const END: u64 = 0;
const PAGE_DATA: u64 = 1;
const PV_INFO: u64 = 2;
const PV_VCPU: u64 = 4;
const HVM_CONTEXT: u64 = 9;

/// From this type on, a frame is broken, only reserved, or not the guest's, and has no page.
const FIRST_WITHOUT_PAGE: u64 = 0xd;
/// The type and size of `struct hvm_hw_cpu`, as far as LSTAR.
const HVM_CPU: (u64, usize) = (2, 968);

struct Saved {
    ram: Scattered,
    vcpus: Vec<Vcpu>,
    refusal: Option<OpenError>,
}

pub fn parse(store: Bytes, progress: Progress<'_>) -> Result<Image, OpenError> {
    let mut pass = Pass::new(&*store, MAGIC.len() as u64, 0, progress);
    let kind = pass_headers(&mut pass)
        .ok_or_else(|| damaged("its header, or it is from before Xen 4.6"))?;
    let mut saved = Saved { ram: Scattered::new(store.clone()), vcpus: Vec::new(), refusal: None };
    let is_whole = saved.read_records(&mut pass).is_some();
    saved.refusal.map_or(Ok(()), Err)?;

    let (name, layout) = (if kind == PV { "PV" } else { "HVM" }, saved.ram.layout());
    let mut image = Image::new(format!("saved Xen domain, {name}"), Arc::new(saved.ram), layout);
    (image.context.vcpus, image.context.is_paravirtualized) = (saved.vcpus, kind == PV);
    (image.account.cut_off, image.account.is_selective) = ((!is_whole).then_some(0), true);
    Ok(image)
}

/// Returns the kind of the domain.
fn pass_headers(pass: &mut Pass<'_, '_>) -> Option<u64> {
    let configuration = pass.fields::<16>()?.little(12, 4);
    pass.skip(configuration)?;
    pass.fields::<16>().filter(|header| header.0.starts_with(b"LibxlFmt"))?;
    pass.fields::<8>().filter(|record| record.little(0, 4) == LIBXC_STREAM)?;
    pass.fields::<24>().filter(|header| header.0[8..].starts_with(b"XENF"))?;
    Some(pass.fields::<16>()?.little(0, 4))
}

impl Saved {
    fn read_records(&mut self, pass: &mut Pass<'_, '_>) -> Option<()> {
        loop {
            let header = pass.fields::<8>()?;
            let (kind, len) = (header.little(0, 4), header.little(4, 4));
            if len > MAX_RECORD {
                self.refusal = Some(absurd("bytes in one record", len, MAX_RECORD));
                return None;
            }
            let next = pass.position + len.next_multiple_of(8);
            match kind {
                END => return Some(()),
                PAGE_DATA => self.read_pages(pass, len)?,
                PV_INFO if pass.big::<1>()? != 8 => {
                    self.refusal = Some(narrow_guest());
                    return None;
                }
                PV_VCPU if len >= 8 + CONTEXT as u64 && self.vcpus.len() < MAX_VCPUS => {
                    let index = pass.fields::<8>()?.little(0, 4) as u32;
                    self.vcpus.push(from_context(index, &pass.fields()?, true));
                }
                HVM_CONTEXT => self.vcpus = hvm_vcpus(pass.take(len)?),
                _ => {}
            }
            pass.skip(next.checked_sub(pass.position)?)?;
        }
    }

    fn read_pages(&mut self, pass: &mut Pass<'_, '_>, len: u64) -> Option<()> {
        let count = Some(pass.fields::<8>()?.little(0, 4)).filter(|&count| count < len / 8)?;
        let frames = pass.take(8 * count)?.to_vec();
        for word in frames.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)) {
            let frame = word & ((1 << 52) - 1);
            if frame >= MAX_RAM / PAGE_SIZE {
                self.refusal = Some(absurd("pages", frame + 1, MAX_RAM / PAGE_SIZE));
                return None;
            }
            if word >> 60 < FIRST_WITHOUT_PAGE {
                self.ram.put(frame, Place::At(pass.skip(PAGE_SIZE)?));
            }
        }
        Some(())
    }
}

fn hvm_vcpus(mut records: &[u8]) -> Vec<Vcpu> {
    let records = std::iter::from_fn(|| {
        let header = Fields::<8>(*records.split_off(..8)?.first_chunk()?);
        Some((header, records.split_off(..header.little(4, 4) as usize)?))
    });
    let vcpu = |(header, body): (Fields<8>, &[u8])| {
        let cpu = Fields::<{ HVM_CPU.1 }>(
            *body.first_chunk().filter(|_| header.little(0, 2) == HVM_CPU.0)?,
        );
        let word = |at| cpu.little(at, 8);
        Some(Vcpu {
            index: header.little(2, 2) as u32,
            instruction_pointer: Some(VirtAddr(word(640))),
            interrupts_enabled: Some(word(648) & Vcpu::INTERRUPT_FLAG != 0),
            cr0: word(656),
            cr3: word(672),
            cr4: word(680),
            idt_base: Some(VirtAddr(word(872))),
            syscall_entry: Some(VirtAddr(word(960))),
            ..Vcpu::default()
        })
    };
    records.filter_map(vcpu).take(MAX_VCPUS).collect()
}
