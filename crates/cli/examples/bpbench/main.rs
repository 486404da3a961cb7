//! What a breakpoint costs a guest, by each method. The guest times itself with `lab/guest/bpbench.c`.
//!
//! With `TARGET` and `SSH` set, it measures that guest of this host's. Otherwise it boots the lab's Xen
//! and QEMU, or the one that its argument names.

mod plot;
mod rig;
mod table;

use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use exoscope_lab::xen::{Config, GuestType, Host, Processor, Release};
use exoscope_lab::{Kernel, Machine, QemuBuild, has_kvm};

use self::rig::{Holder, Rig};

const KERNEL: Kernel = Kernel::V6_1;
const WORKLOADS: [&str; 5] =
    ["timer", "execute-breakpoint", "execute-page", "read-breakpoint", "read-page"];
const ON_XEN: [&str; 5] =
    ["skip answer", "emulation answer", "altp2m-fast view", "repair answer", "altp2m view"];
const ON_QEMU: [&str; 2] = ["skip hardware", "repair hardware"];
/// What the two workloads that read must get: a return, and 4095 no-ops with it.
const TRUE_READS: [u64; 5] = [0, 0, 0, 0xc3, 4095 * 0x90 + 0xc3];

/// One way of holding the breakpoint, and the ticks of each repeat of each workload.
pub struct Row {
    name: String,
    holder: Option<Holder>,
    samples: [Vec<u64>; 5],
    /// For each round, the host's nanoseconds for one hit. QEMU stops the guest's clock at each.
    by_host: Vec<u64>,
}

/// How long to measure.
struct Effort {
    /// The rows take turns, so that a noisy host treats them alike.
    rounds: usize,
    repeats: usize,
    /// Reading the page is 4096 hits on Xen, and QEMU's emulation steps through it.
    of_whole_page: [usize; 2],
}

impl Row {
    fn new(name: &str, holder: Option<Holder>) -> Self {
        Self { name: name.into(), holder, samples: Default::default(), by_host: Vec::new() }
    }

    fn ours(choices: &[&'static str]) -> Vec<Self> {
        let row = |choice: &&'static str| {
            Self::new(&choice.replace(' ', ", "), Some(Holder::Ours(choice)))
        };
        [Self::new("no breakpoint", None)].into_iter().chain(choices.iter().map(row)).collect()
    }

    fn measure(&mut self, rig: &Rig<'_>, effort: &Effort) -> Result<()> {
        let held = self.holder.as_ref().map(|holder| rig.hold(holder)).transpose()?;
        let is_baseline = matches!(self.holder, Some(Holder::Bare(_) | Holder::Gdb(_)));
        let (usual, [executions, reads]) = (effort.repeats, effort.of_whole_page);
        let (repeats, mut times) = ([usual, usual, executions, usual, reads], [Duration::ZERO; 5]);
        for (index, workload) in WORKLOADS.iter().enumerate().take(if is_baseline { 3 } else { 5 })
        {
            let (start, repeats) = (Instant::now(), repeats[index]);
            let reply = rig.ask(&format!("{workload} {repeats}"))?;
            times[index] = start.elapsed();
            let numbers: Vec<u64> =
                reply.split(' ').skip(1).map(str::parse).collect::<Result<_, _>>()?;
            ensure!(numbers[0] == TRUE_READS[index], "{workload} saw the breakpoint");
            self.samples[index].extend(&numbers[1..]);
        }
        // The timer's run costs what asking the guest does.
        self.by_host.push(times[1].saturating_sub(times[0]).as_nanos() as u64 / usual as u64);
        let expected = usual + executions;
        let hits = held.map_or(Ok(expected), |held| held.release())?;
        ensure!(hits == expected, "there were {hits} hits, and not {expected}");
        Ok(())
    }
}

fn run(
    rig: &Rig<'_>,
    (name, title): (&str, &str),
    mut rows: Vec<Row>,
    effort: &Effort,
    counts_instructions: bool,
) -> Result<()> {
    for round in 0..effort.rounds {
        for row in &mut rows {
            eprintln!("{name}, round {}: {}", round + 1, row.name);
            row.measure(rig, effort).with_context(|| row.name.clone())?;
        }
    }
    let unit = if counts_instructions {
        (1.0, "instructions")
    } else {
        (rig.ask("rate")?.parse::<f64>()? / 1e6, "µs")
    };
    rows.iter_mut().flat_map(|row| &mut row.samples).for_each(|samples| samples.sort_unstable());
    rows.iter_mut().for_each(|row| row.by_host.sort_unstable());
    let folder =
        env::current_exe()?.ancestors().nth(3).context("no target folder")?.join("bpbench");
    fs::create_dir_all(&folder)?;
    let (table, picture) =
        (table::render(title, &rows, unit, !rig.is_xen()), folder.join(format!("{name}.svg")));
    fs::write(folder.join(format!("{name}.md")), &table)?;
    plot::draw(&picture, title, &rows, unit)?;
    println!("{table}\nThe box plot is {}\n", picture.display());
    Ok(())
}

fn lab_xen() -> Result<()> {
    let mut host = Host {
        processor: Processor::Intel,
        guest_mib: 384,
        ..Host::new(Release::V4_17, KERNEL, "")
    };
    host.programs = vec![(rig::hold_program()?, "hold"), (Release::V4_17.bare_loop()?, "bare")];
    let dom0 = host.boot()?;
    let domain = dom0.create(&Config {
        settings: r#"altp2m="external";"#.into(),
        ..Config::new(GuestType::Pvh, KERNEL)
    })?;
    let rig = Rig::start(
        Box::new(|line| domain.run(line)),
        Some(&dom0),
        format!("xen:{}", domain.id()),
        "bpbench",
    )?;
    let mut rows = Row::ours(&ON_XEN);
    let bare = |method| Row::new(&format!("{method}, bare C loop"), Some(Holder::Bare(method)));
    rows.extend(["emulation", "altp2m-fast", "repair", "altp2m"].map(bare));
    let effort = Effort { rounds: 1, repeats: 1001, of_whole_page: [201, 3] };
    run(&rig, ("xen", "Xen 4.17 on Bochs (emulated)"), rows, &effort, true)
}

fn lab_qemu() -> Result<()> {
    for (name, build) in [("qemu", QemuBuild::Installed), ("qemu-newest", QemuBuild::Newest)] {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("gdb");
        let qemu_arguments =
            vec!["-gdb".into(), format!("unix:{},server=on,wait=off", socket.display())];
        let guest = Machine { build, qemu_arguments, ..Machine::new(KERNEL) }.boot()?;
        let target = format!("qmp:{}", guest.qmp_socket().display());
        let rig = Rig::start(Box::new(|line| guest.run(line)), None, target, "bpbench")?;
        let mut rows = Row::ours(&ON_QEMU);
        rows.push(Row::new("gdb", Some(Holder::Gdb(socket))));
        let version = guest.hmp("info version")?;
        let version: String =
            version.chars().take_while(|c| c.is_ascii_digit() || *c == '.').collect();
        let title = format!("QEMU {version} {}", if has_kvm() { "with KVM" } else { "(emulated)" });
        let effort = Effort { rounds: 7, repeats: 500, of_whole_page: [5, 50] };
        run(&rig, (name, &title), rows, &effort, false)?;
    }
    Ok(())
}

fn own_guest(target: String) -> Result<()> {
    let ssh =
        env::var("SSH").context("SSH must be a command that runs its argument in the guest")?;
    let is_xen = rig::is_dom0();
    let program = rig::install(&ssh)?;
    let rig = Rig::start(Box::new(|line| rig::remote(&ssh, line)), None, target.clone(), &program)?;
    let mut rows = Row::ours(if is_xen { &ON_XEN } else { &ON_QEMU });
    rows.retain(|row| {
        let problem = row.holder.as_ref().and_then(|holder| holder.problem(&target));
        problem.inspect(|problem| eprintln!("{} is left out: {problem}", row.name)).is_none()
    });
    let repeats = env::var("REPEATS")
        .map_or(Ok(if is_xen { 20_000 } else { 2000 }), |text| text.parse())
        .context("REPEATS")?;
    run(
        &rig,
        ("guest", &target),
        rows,
        &Effort {
            rounds: 10,
            repeats,
            of_whole_page: [repeats.div_ceil(if is_xen { 1 } else { 100 }), repeats.div_ceil(2000)],
        },
        false,
    )
}

fn main() -> Result<()> {
    if let Ok(target) = env::var("TARGET") {
        return own_guest(target);
    }
    let chosen: Vec<String> = env::args().skip(1).collect();
    ensure!(chosen.iter().all(|word| word == "xen" || word == "qemu"), "ONLY takes xen or qemu");
    let labs: [(&str, fn() -> _); 2] = [("qemu", lab_qemu), ("xen", lab_xen)];
    labs.iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name))
        .try_for_each(|(_, lab)| lab())
}
