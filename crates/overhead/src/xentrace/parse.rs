//! The text of `xenalyze --summary`, as Xen 4.17 to 4.20 print it.

use std::io::{BufRead, BufReader, Read};
use std::str::FromStr;

use encoding_rs_io::DecodeReaderBytesBuilder;
use foldhash::{HashMap, HashSet};

use super::{Class, Domain, Event, IDLE_DOMAIN, LOST, RUN_STATES, RUNNING, Summary, Vcpu};
use crate::error::quoted;

const START: &str = "Total time: ";
/// `xenalyze` ends each domain with this heading.
const DOMAIN_END: &str = "Emulate eip list";
/// The exit by which a guest makes a hypercall, on Intel's processors and on AMD's.
const HYPERCALL_EXITS: [&str; 2] = ["VMCALL", "VMEXIT_VMMCALL"];
/// For a hypercall from this number on, `xenalyze` reads past the end of its table of names.
const FIRST_NEWER: usize = 38;
const NEWER_HYPERCALLS: [&str; 5] = ["tmem_op", "argo_op", "xenpmu_op", "dm_op", "hypfs_op"];

const MAX_LINE: u64 = 1 << 20;
const MAX_NAME: usize = 64;
const MAX_EVENTS: usize = 4096;
const MAX_VCPUS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// Before the summary, where a prompt or `xenalyze`'s warnings may be.
    Above,
    Volumes,
    /// A part of a domain that says nothing of what is wanted.
    Other,
    RunStates,
    PvEvents,
    /// The names under the PV event `hypercall`.
    PvHypercalls,
    Exits,
    /// The names under one of [`HYPERCALL_EXITS`].
    HvmHypercalls,
    AfterDomain,
}

struct Parser {
    summary: Summary,
    section: Section,
    cpus: u32,
    vcpus: usize,
    /// How many vCPUs had records lost, for however short a time.
    lost: usize,
    ids: HashSet<u32>,
    /// The place of each name in the summary's events, by class.
    places: [HashMap<String, u32>; 3],
    /// The vCPU that is being read.
    vcpu: Option<Vcpu>,
    counts: Vec<(u32, u32)>,
}

/// The error names a line.
pub(super) fn summary(input: impl Read) -> Result<Summary, String> {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let mut input = BufReader::with_capacity(1 << 16, text);
    let (mut parser, mut line, mut number) = (Parser::new(), Vec::new(), 0_u64);
    loop {
        line.clear();
        let read = input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line);
        match read.map_err(|error| error.to_string())? as u64 {
            0 => return parser.finish(number),
            MAX_LINE => return Err(format!("line {}: it is too long for a summary", number + 1)),
            _ => number += 1,
        }
        let text = String::from_utf8_lossy(&line);
        parser.take(text.trim_ascii_end()).map_err(|cause| {
            let is_last = !line.ends_with(b"\n") && parser.section != Section::AfterDomain;
            let cause = if is_last { "it is cut off" } else { cause };
            format!("line {number}: {cause}: {}", quoted(text.trim()))
        })?;
    }
}

type Step = Result<(), &'static str>;

impl Parser {
    fn new() -> Self {
        let (domains, warnings, events) = Default::default();
        Self {
            summary: Summary { seconds: 0.0, cpu_hz: 0.0, domains, warnings, events },
            section: Section::Above,
            cpus: 0,
            vcpus: 0,
            lost: 0,
            ids: HashSet::default(),
            places: Default::default(),
            vcpu: None,
            counts: Vec::new(),
        }
    }

    fn take(&mut self, line: &str) -> Step {
        if self.section == Section::Above {
            // Some of the warnings above end with no line break, and a prompt may quote these words.
            let start = line
                .rsplit_once(START)
                .filter(|(_, rest)| rest.starts_with(|c: char| c.is_ascii_digit()));
            return start.map_or(Ok(()), |(_, rest)| self.start(rest));
        }
        let words = line.trim_ascii_start();
        let indent = line.len() - words.len();
        if words.is_empty() || self.heading(words)? {
            return Ok(());
        }
        match self.section {
            Section::Volumes => self.cpus += u32::from(words.starts_with("- cpu ")),
            Section::RunStates => self.run_state(words)?,
            Section::PvEvents | Section::PvHypercalls => self.pv_event(words)?,
            Section::Exits | Section::HvmHypercalls => self.exit(words, indent)?,
            Section::Above | Section::Other | Section::AfterDomain => {}
        }
        Ok(())
    }

    /// Takes `8.72 seconds (using cpu speed 2.40 GHz)`.
    fn start(&mut self, rest: &str) -> Step {
        let words: Vec<&str> = rest.split_ascii_whitespace().collect();
        let [seconds, "seconds", "(using", "cpu", "speed", speed, unit] = words[..] else {
            return Err("this is not how a summary starts");
        };
        let unit = match unit {
            "GHz)" => 1e9,
            "MHz)" => 1e6,
            "kHz)" => 1e3,
            _ => return Err("the processor's speed has no unit"),
        };
        (self.summary.seconds, self.summary.cpu_hz) = (amount(seconds)?, amount(speed)? * unit);
        self.section = Section::Volumes;
        if self.summary.cpu_hz > 0.0 { Ok(()) } else { Err("the processor's speed is zero") }
    }

    /// Says whether the line was one.
    fn heading(&mut self, words: &str) -> Result<bool, &'static str> {
        let is_in_domain = !matches!(self.section, Section::Volumes | Section::AfterDomain);
        let between = |front, back| words.strip_prefix(front)?.strip_suffix(back);
        self.section = if let Some(id) = between("|-- Domain ", " --|") {
            if is_in_domain {
                return Err("the domain above is cut off");
            }
            let id = number(id)?;
            if !self.ids.insert(id) || self.ids.len() > MAX_VCPUS {
                return Err("this domain comes twice, or is one too many");
            }
            self.summary.domains.push(Domain { id, vcpus: Vec::new() });
            Section::Other
        } else if words.starts_with(START) {
            return Err("a second summary starts here, and each needs a file of its own");
        } else if !is_in_domain {
            return Ok(false);
        } else if let Some(id) = between("-- v", " --") {
            self.end_vcpu();
            self.vcpus += 1;
            if self.vcpus > MAX_VCPUS {
                return Err("there are more than a million vCPUs");
            }
            self.vcpu = Some(Vcpu { id: number(id)?, ..Vcpu::default() });
            Section::Other
        } else {
            match words {
                // A domain's own run states say only how its vCPUs overlapped.
                "Runstates:" if self.vcpu.is_some() => Section::RunStates,
                "PV events:" if self.vcpu.is_some() => Section::PvEvents,
                "Exit reasons:" if self.vcpu.is_some() => Section::Exits,
                "Guest interrupt counts:" => Section::Other,
                DOMAIN_END => {
                    self.end_vcpu();
                    self.summary
                        .domains
                        .last_mut()
                        .into_iter()
                        .for_each(|domain| domain.vcpus.shrink_to_fit());
                    Section::AfterDomain
                }
                _ => return Ok(false),
            }
        };
        Ok(true)
    }

    fn end_vcpu(&mut self) {
        if let Some((vcpu, domain)) = self.vcpu.take().zip(self.summary.domains.last_mut()) {
            domain.vcpus.push(Vcpu { counts: self.counts.drain(..).collect(), ..vcpu });
        }
    }

    /// Takes `running:    7296  3.54s 1165512 {250578|3994092|20953716}`.
    fn run_state(&mut self, words: &str) -> Step {
        let (name, figures) = words.split_once(':').ok_or("a run state was expected")?;
        if name == "cpu affinity" {
            self.section = Section::Other;
        }
        // The others are the reasons for being runnable, and the time before a vCPU's first record.
        if let Some((state, vcpu)) =
            RUN_STATES.iter().position(|&state| state == name).zip(self.vcpu.as_mut())
        {
            let seconds = figures.split_ascii_whitespace().nth(1);
            let seconds = seconds.and_then(|word| word.strip_suffix('s'));
            vcpu.seconds[state] += amount(seconds.ok_or("a run state has no time")?)?;
            self.lost += usize::from(state == LOST);
        }
        Ok(())
    }

    /// Takes `emulate privop  424476`, or `mmu_update      [ 1]:   8556` under `hypercall`.
    fn pv_event(&mut self, words: &str) -> Step {
        let (name, count) = words.rsplit_once(' ').ok_or("an event has no count")?;
        let (name, count) = (name.trim_ascii_end(), number(count)?);
        if let Some((name, code)) = name.strip_suffix("]:").and_then(|name| name.split_once('[')) {
            if self.section != Section::PvHypercalls {
                return Err("a hypercall is listed under another event");
            }
            let name = match number::<usize>(code.trim())?.checked_sub(FIRST_NEWER) {
                Some(place) => NEWER_HYPERCALLS.get(place).copied().unwrap_or(code.trim()),
                None => name.trim_ascii_end(),
            };
            return self.count(Class::Hypercall, name, count);
        }
        self.section = Section::PvEvents;
        match name {
            "hypercall" => {
                self.section = Section::PvHypercalls;
                self.vcpu.iter_mut().for_each(|vcpu| vcpu.hypercalls += u64::from(count));
                Ok(())
            }
            // These are among the hypercalls, or among the traps, already.
            "hypercall (subcall)" => Ok(()),
            _ if name.starts_with('[') => Ok(()),
            _ => self.count(Class::Pv, name, count),
        }
    }

    /// Takes `VMCALL     155  0.01s  0.25% 123 cyc {…}`, or `[  sched_op]   12 …` under that one.
    /// What else is indented under an exit is its handler's detail.
    fn exit(&mut self, words: &str, indent: usize) -> Step {
        let first_count =
            |figures: &str| number(figures.split_ascii_whitespace().next().unwrap_or(""));
        if let Some(rest) = words.strip_prefix('[') {
            return match rest.split_once(']').filter(|_| self.section == Section::HvmHypercalls) {
                Some((name, figures)) => {
                    // That stands for all those beyond `xenalyze`'s table.
                    let name = if name.trim() == "max" { "other" } else { name.trim() };
                    self.count(Class::Hypercall, name, first_count(figures)?)
                }
                None => Ok(()),
            };
        }
        let (name, figures) = words.split_once(' ').unwrap_or((words, ""));
        // An exit that has no name is a number, set far to the right.
        let is_unnamed = indent > 12 && name.bytes().all(|byte| byte.is_ascii_digit());
        if indent > 1 && !is_unnamed || name.bytes().any(|byte| byte.is_ascii_lowercase()) {
            return Ok(());
        }
        let count = first_count(figures)?;
        self.section = Section::Exits;
        if HYPERCALL_EXITS.contains(&name) {
            self.section = Section::HvmHypercalls;
            self.vcpu.iter_mut().for_each(|vcpu| vcpu.hypercalls += u64::from(count));
        }
        self.count(Class::Exit, name, count)
    }

    fn count(&mut self, class: Class, name: &str, count: u32) -> Step {
        let (places, events) = (&mut self.places[class as usize], &mut self.summary.events);
        let place = match places.get(name) {
            Some(&place) => place,
            None if events.len() == MAX_EVENTS || name.len() > MAX_NAME => {
                return Err("this is no event of Xen's");
            }
            None => {
                events.push(Event { class, name: name.into() });
                *places.entry(name.into()).or_insert(events.len() as u32 - 1)
            }
        };
        self.counts.push((place, count));
        Ok(())
    }

    fn finish(mut self, lines: u64) -> Result<Summary, String> {
        let end = |cause: &str| Err(format!("line {}: {cause}", lines.max(1)));
        match self.section {
            Section::Above if lines == 0 => return end("it is empty"),
            Section::Above => {
                return end("it ends here, and no line has a summary's \"Total time:\"");
            }
            Section::Volumes => {
                return end(
                    "it ends before any domain: it is cut off, or the scheduler was not traced",
                );
            }
            Section::AfterDomain => {}
            _ => return end("it is cut off within a domain"),
        }
        let Summary { seconds, domains, warnings, .. } = &mut self.summary;
        let vcpus = || domains.iter().flat_map(|domain| &domain.vcpus);
        let sum = |state: usize| vcpus().map(|vcpu| vcpu.seconds[state]).sum::<f64>();
        // The idle domain comes last, and is missing only if no processor ever rested.
        if !self.ids.contains(&IDLE_DOMAIN) {
            if sum(RUNNING) + sum(LOST) < 0.9 * *seconds * f64::from(self.cpus) {
                return end(
                    "it is cut off: the idle domain is missing, with much of the processors' time",
                );
            }
            warnings.push("it has no idle domain: no processor rested, or it is cut off".into());
        }
        if let lost @ 1.. = self.lost {
            warnings.push(format!(
                "records were lost for {lost} of its vCPUs, so counts and times are too low; trace fewer events (`xentrace -e`), or with larger buffers (`-S`)"
            ));
        }
        Ok(self.summary)
    }
}

fn number<T: FromStr>(word: &str) -> Result<T, &'static str> {
    word.parse().map_err(|_| "a count is missing, or is no whole number")
}

fn amount(word: &str) -> Result<f64, &'static str> {
    let amount = word.parse().ok().filter(|amount| (0.0..1e12).contains(amount));
    amount.ok_or("a time or a speed is no number")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Of the lab's Xen: dom0, a PV guest with two vCPUs, a PVH guest, and the idle domain.
    const SUMMARY: &str = include_str!("../../traces/quiet.txt");

    #[test]
    fn a_cut_at_any_byte_is_an_error_with_its_line() {
        let whole = SUMMARY.trim_end();
        for len in 0..whole.len() {
            let error = summary(&whole.as_bytes()[..len]).expect_err(&whole[..len]);
            let line = whole[..len].lines().count().max(1);
            assert!(error.starts_with(&format!("line {line}: ")), "{len}: {error}");
        }
        assert_eq!(summary(whole.as_bytes()).unwrap().domains.len(), 4);
    }

    #[test]
    fn intels_exits_and_those_with_no_name_are_read() {
        let exits = "Exit reasons:
 EXTERNAL_INTERRUPT        7  0.00s  0.01%  1200 cyc { 900| 1100| 2000}
  LOCAL_TIMER[249]: 7
 VMCALL                    5  0.00s  0.01%  1500 cyc { 900| 1100| 2000}
    [  sched_op]        5  0.00s  0.01%  1500 cyc { 900| 1100| 2000}
                   55        2  0.00s  0.00%  1500 cyc { 900| 1100| 2000}
   (no handler)        2  0.00s  0.00%  1500 cyc { 900| 1100| 2000}
Guest interrupt counts:
  [243] 246
";
        let text = format!(
            "Total time: 1.00 seconds (using cpu speed 900.00 MHz)\n|-- Domain 7 --|\n-- v0 --\n{exits}{DOMAIN_END}"
        );
        let summary = summary(text.as_bytes()).unwrap();
        let totals = summary.totals_of(7);
        let expected = [
            ("exit.55", 2),
            ("exit.EXTERNAL_INTERRUPT", 7),
            ("exit.VMCALL", 5),
            ("hypercall.sched_op", 5),
        ];
        assert_eq!(totals.counts, expected.map(|(name, count)| (name.into(), count)).into());
        assert_eq!((totals.hypercalls, summary.cpu_hz), (5, 9e8));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn changed_bytes_give_a_line_or_finite_times(edits in prop::collection::vec((0..SUMMARY.len(), any::<u8>()), 1..20)) {
            let mut bytes = SUMMARY.as_bytes().to_vec();
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            match summary(&bytes[..]) {
                Ok(summary) => prop_assert!(summary.totals_of(0).seconds.iter().all(|time| time.is_finite())),
                Err(error) => prop_assert!(error.starts_with("line ") && !error.contains(char::is_control), "{error}"),
            }
        }
    }
}
