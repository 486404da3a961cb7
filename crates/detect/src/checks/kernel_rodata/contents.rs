//! What read-only data holds.

use std::ops::Range;

use exoscope_linux::{Look, Module, Reference, RegionKind, Unreadable};
use exoscope_memory::VirtAddr;

use crate::checks::patrol::{Case, Fault, Judge, Verdict, differences};
use crate::checks::places::Places;
use crate::{CheckName, Finding};

const WORD: usize = 8;
/// How many places of one slice get a finding of their own.
const MAX_WORDED: usize = 32;
const SHOWN_BYTES: usize = 32;
/// A mask of high bits looks like an address among the modules.
const MASK_ZEROS: u32 = 20;

pub(super) struct DataJudge<'l, 'a> {
    places: Places<'l, 'a>,
    reference: Option<&'l Reference>,
}

impl<'l, 'a> DataJudge<'l, 'a> {
    pub fn new(look: &'l Look<'a>, reference: Option<&'l Reference>) -> Self {
        Self { places: Places::new(look), reference }
    }

    /// The words that point at code among the modules, which was not there when the kernel was built.
    fn foreign_pointers(&self, start: VirtAddr, live: &[u8]) -> Vec<usize> {
        let look = self.places.look;
        let Ok(image) = look.kernel.image() else { return Vec::new() };
        // With 32 bits, too many numbers look like such an address.
        let area = if look.kernel.word() == 8 { look.module_area() } else { return Vec::new() };
        let is_foreign = |value: VirtAddr| {
            area.contains(&value)
                && !image.whole.contains(&value)
                && value.0.trailing_zeros() < MASK_ZEROS
                && look.space.translate(value).is_ok()
                && self.places.is_entry(value)
        };
        let words =
            live.as_chunks().0.iter().map(|&word| VirtAddr(u64::from_le_bytes(word))).enumerate();
        let offsets = words.filter(|&(_, value)| is_foreign(value)).map(|(index, _)| index * WORD);
        offsets
            .filter(|&offset| !image.written_at_boot.contains(&(start + offset as u64)))
            .collect()
    }

    fn finding(
        &self,
        at: VirtAddr,
        live: &[u8],
        expected: Option<&[u8]>,
        (reason, how): (&'static str, &str),
    ) -> Finding {
        let shown = |bytes: &[u8]| hex::encode(&bytes[..bytes.len().min(SHOWN_BYTES)]);
        let (place, found) = (self.places.name(at), shown(live));
        let target = live
            .first_chunk()
            .map(|&word| self.places.look.kernel.wrap(VirtAddr(u64::from_le_bytes(word))));
        let target = target
            .filter(|&target| expected.is_none() || self.places.owner(target).is_some())
            .map(|target| (target, self.places.name(target)));
        let points =
            target.as_ref().map(|(_, name)| format!(", and points at {name}")).unwrap_or_default();
        let original =
            expected.map(|bytes| format!(", in place of {}", shown(bytes))).unwrap_or_default();
        let summary = format!("the read-only data at {place} {how}{points}");
        let evidence = format!("the {} bytes at {at} hold {found}{original}", live.len());
        let mut finding =
            Finding::new(self.places.look.kernel, CheckName::KernelRodata, at, summary, evidence)
                .text("symbol", place.as_str())
                .text("reason", reason)
                .address("address", at)
                .number("size", live.len() as u64)
                .text("bytes", found.as_str());
        if let Some(expected) = expected {
            finding = finding.text("expected", shown(expected).as_str());
        }
        target.into_iter().fold(finding, |finding, (target, name)| {
            finding.address("target", target).text("target_name", name.as_str())
        })
    }
}

impl<'a> Judge<'a> for DataJudge<'_, 'a> {
    const KIND: RegionKind = RegionKind::ReadOnly;
    type Notes = ();

    fn look(&self) -> &Look<'a> {
        self.places.look
    }

    fn notes(&self, _: Option<&Module>, _: &Range<VirtAddr>) -> Result<(), Unreadable> {
        Ok(())
    }

    fn verdict(&self, (): &(), case: Case<'_>) -> Verdict {
        let (Case { start, before, .. }, live) = (&case, &case.sample.bytes[..]);
        let image = self
            .places
            .look
            .kernel
            .image()
            .ok()
            .filter(|image| case.is_unproven && image.whole.contains(start));
        let mut verdict = Verdict::default();
        let mut add =
            |words: Range<usize>, expected: Option<&Vec<u8>>, how: (&'static str, &str)| {
                let extent = *start + words.start as u64..*start + words.end as u64;
                let is_worded = verdict.faults.len() < MAX_WORDED;
                let finding = is_worded.then(|| {
                    self.finding(
                        extent.start,
                        &live[words.clone()],
                        expected.map(|bytes| &bytes[words]),
                        how,
                    )
                });
                verdict.faults.push(Fault { extent, is_change: how.0 == "changed", finding });
            };
        let is_unchanged = |&offset: &usize| {
            before.as_ref().is_none_or(|before| {
                before[offset / WORD * WORD..][..WORD] == live[offset / WORD * WORD..][..WORD]
            })
        };
        if let Some(old) = before {
            runs(differences(old, live))
                .into_iter()
                .for_each(|words| add(words, Some(old), ("changed", "has changed")));
        }
        match (image, self.reference) {
            (None, _) => {}
            (Some(image), Some(reference)) => {
                let shipped = reference.shipped(*start, live);
                // On some processors, the boot splits a literal list of options in place.
                let is_split = |offset: usize| {
                    (shipped[offset], live[offset]) == (b',', 0)
                        && shipped[offset.saturating_sub(1)].is_ascii_alphanumeric()
                };
                let offsets = differences(&shipped, live).filter(|&offset| {
                    !is_split(offset) && !image.written_at_boot.contains(&(*start + offset as u64))
                });
                runs(offsets.filter(is_unchanged)).into_iter().for_each(|words| {
                    add(words, Some(&shipped), ("differs", "differs from the kernel's file"))
                });
            }
            (Some(_), None) => {
                let offsets = self.foreign_pointers(*start, live).into_iter().filter(is_unchanged);
                offsets.for_each(|offset| {
                    add(offset..offset + WORD, None, ("pointer", "cannot be the kernel's own"))
                });
            }
        }
        verdict
    }
}

/// The runs of whole words that hold these offsets.
fn runs(offsets: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for word in offsets.map(|offset| offset / WORD * WORD) {
        match runs.last_mut() {
            Some(last) if word <= last.end => last.end = word + WORD,
            _ => runs.push(word..word + WORD),
        }
    }
    runs
}
