//! What a guard costs a guest, with the workloads and the stages of the EagleEye paper.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use exoscope_lab::xen::{Config, Dom0, GuestType, Host, Job, Processor, Release};
use exoscope_lab::{Kernel, Lines, Machine, QemuBuild, Shell, jobs};

use crate::PROGRAM;
use crate::measure::report;

const KERNEL: Kernel = Kernel::V6_1;
const ZIP: &str = "/usr/lib/7zip/7za";
const JOBS: [(&str, &str); 4] = [
    ("compress", "$ZIP a -mmt1 /tmp/out/tree.7z /jobs/tree"),
    ("unpack", "$ZIP x -mmt1 -o/tmp/out /jobs/tree.7z"),
    (
        "compile",
        "sh -c 'for unit in /jobs/sources/*; do /usr/bin/tcc -c $unit -o /tmp/out/o || exit; done'",
    ),
    (
        "encode",
        "/usr/bin/flac -s -8 -e --force-raw-format --endian=little --sign=unsigned --channels=1 --bps=8 \
        --sample-rate=44100 -o /tmp/out/sound /jobs/sound",
    ),
];
/// A host that has run for a while has verdicts for its programs.
const WARM_UP: &str = "uses time sh -c \"$ZIP; /usr/bin/tcc -v; /usr/bin/flac -v\"";
const STAGES: [(&str, &str); 5] = [
    ("hooks", "hooks"),
    ("+ acknowledgement", "answers every-open filtered"),
    ("+ file reading", "reading every-open filtered"),
    ("+ engine", "engine every-open filtered"),
    ("default policy", "engine"),
];

type Times = [f64; JOBS.len()];

fn stages() -> PathBuf {
    Path::new(PROGRAM).with_file_name("examples/stages")
}

/// A hundred rules of three random words each, none of which matches.
fn write_rules(folder: &Path) -> Result<PathBuf> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word = || String::from_iter((0..12).map(|_| random.alphanumeric()));
    let rule = |number| {
        let [a, b, c] = [word(), word(), word()];
        format!(
            "rule r{number} {{ strings: $a = \"{a}\" $b = \"{b}\" nocase $c = \"{c}\" wide condition: 2 of them }}\n"
        )
    };
    let path = folder.join("rules.yar");
    fs::write(&path, (0..100).map(rule).collect::<String>())?;
    Ok(path)
}

fn prepare(guest: &Shell) -> Result<()> {
    guest.run(&format!("ZIP={ZIP}; $ZIP a -mmt1 /jobs/tree.7z /jobs/tree")).map(drop)
}

/// `time` runs a line that prints microseconds, and returns the milliseconds that count.
fn time_jobs(guest: &Shell, time: impl Fn(&str) -> Result<f64>) -> Result<Times> {
    guest.run(WARM_UP)?;
    let mut times = Times::default();
    for ((_, job), time_of_job) in JOBS.iter().zip(&mut times) {
        guest.run("rm -rf /tmp/out; mkdir /tmp/out")?;
        *time_of_job = time(&format!("uses time {job}"))?;
    }
    Ok(times)
}

fn print_row(name: &str, times: &Times, baseline: Option<&Times>) -> Times {
    let costs = std::array::from_fn(|job| {
        baseline.map_or(0.0, |base| 100.0 * (times[job] / base[job] - 1.0))
    });
    let cell = |job: usize| match baseline {
        Some(_) => format!("{:+.1}%", costs[job]),
        None => format!("{:.0} ms", times[job]),
    };
    println!("| {name} | {} |", Vec::from_iter((0..JOBS.len()).map(cell)).join(" | "));
    costs
}

fn print_heading() {
    println!("\n| | {} |", JOBS.map(|job| job.0).join(" | "));
}

struct Stage<'a>(Job<'a>, Lines);

impl<'a> Stage<'a> {
    fn start(dom0: &'a Dom0, words: &str) -> Result<Self> {
        let (job, lines) = dom0.spawn(&format!("stages xen:pvh {words}"))?;
        let said = lines.until(|_| true)?;
        ensure!(said == ["ready"], "{said:?}");
        Ok(Self(job, lines))
    }

    /// Sets the engine's time, and has it forget its verdicts.
    fn reset(&self, milliseconds: u32) -> Result<()> {
        self.0.send(&milliseconds.to_string())?;
        self.1.until(|line| line == "ready").map(drop)
    }

    fn end(self) -> Result<()> {
        self.0.send("end")?;
        self.1.until(|line| line == "@@exit 0").map(drop)
    }
}

pub fn on_xen() -> Result<()> {
    println!(
        "Xen, dom0 and the guest share Bochs's one processor. A millisecond is a million instructions."
    );
    let folder = tempfile::tempdir()?;
    let (rules, inside) = (write_rules(folder.path())?, folder.path().join("stages"));
    ensure!(
        Command::new("strip").arg(stages()).arg("-o").arg(&inside).status()?.success(),
        "strip failed"
    );
    let host = Host {
        processor: Processor::Intel,
        rate: 1_000_000_000,
        guest_mib: 512,
        programs: vec![(inside.clone(), "stages")],
        files: vec![rules.clone()],
        guest_files: [jobs()?, vec![rules, inside]].concat(),
        ..Host::new(Release::V4_17, KERNEL, "")
    };
    let dom0 = host.boot()?;
    let config =
        Config { mib: 448, settings: "vcpus=4;".into(), ..Config::new(GuestType::Pvh, KERNEL) };
    let guest = dom0.create(&config)?;
    prepare(&guest)?;
    let time = |line: &str| Ok(guest.run(line)?.parse::<f64>()? / 1e3);

    print_heading();
    let baseline = time_jobs(&guest, time)?;
    print_row("no guard", &baseline, None);
    let mut costs = Vec::new();
    for (name, words) in STAGES {
        let stage = Stage::start(&dom0, words)?;
        costs.push(print_row(name, &time_jobs(&guest, time)?, Some(&baseline)));
        stage.end()?;
    }
    print_row("no guard, again", &time_jobs(&guest, time)?, Some(&baseline));
    guest.run("mkfifo /said; /stages / inside >/said & read said </said; [ $said = ready ]")?;
    print_row("the engine in the guest", &time_jobs(&guest, time)?, Some(&baseline));
    guest.run("killall stages")?;
    println!();
    for (job, most) in [(0, 7.0), (1, 100.0)] {
        let cost = costs[3][job];
        report(JOBS[job].0, &format!("{cost:+.1}%"), &format!("under {most}%"), cost < most);
    }
    compare_holds(&dom0, &guest)
}

/// What is gained where only the thread waits for a slow engine, and not the whole guest.
fn compare_holds(dom0: &Dom0, guest: &Shell) -> Result<()> {
    const THREADS: [usize; 4] = [1, 2, 4, 5];
    const DELAYS: [u32; 3] = [5, 10, 20];
    let pace = |count: u32| -> Result<f64> {
        let said = guest.run(&format!("uses pace {count} /jobs/slow0"))?;
        Ok(said.split(' ').next().context("no pace")?.parse()?)
    };
    let (free, mut times) = (pace(0)?, Vec::new());
    for hold in ["thread", "pause"] {
        let stage = Stage::start(dom0, &format!("sleep every-open {hold}"))?;
        guest.run(WARM_UP)?;
        // The second run knows how long a scan takes.
        let run = || stage.reset(20).and_then(|()| guest.run(WARM_UP)).and_then(|_| pace(8));
        let share = 100.0 * run().and_then(|_| run())? / free;
        if hold == "pause" {
            println!("With the guest paused, that is {share:.0}%.");
        } else {
            report("other threads' pace", &format!("{share:.0}%"), "at least 90%", share >= 90.0);
        }
        for (delay, threads) in
            DELAYS.into_iter().flat_map(|delay| THREADS.map(|threads| (delay, threads)))
        {
            stage.reset(delay)?;
            guest.run(&format!("{WARM_UP}; rm -rf /tmp/out; mkdir /tmp/out"))?;
            let each = "$ZIP a -mmt1 -md64k /tmp/out/\\$n /jobs/slow\\$n";
            let line = format!(
                "uses time sh -c \"for n in \\$(seq 0 {}); do {each} & done; wait\"",
                threads - 1
            );
            times.push(guest.run(&line)?.parse::<f64>()?);
        }
        stage.end()?;
    }
    println!(
        "\n| speed-up with threads | {} |",
        THREADS.map(|count| count.to_string()).join(" | ")
    );
    let (held, paused) = times.split_at(times.len() / 2);
    let gains = Vec::from_iter(
        held.iter()
            .zip(paused)
            .map(|(held, paused)| format!("{:+.0}%", 100.0 * (paused / held - 1.0))),
    );
    for (delay, row) in DELAYS.iter().zip(gains.chunks(THREADS.len())) {
        println!("| a scan of {delay} ms | {} |", row.join(" | "));
    }
    Ok(())
}

/// QEMU stops the guest's clock at each hit, so these times are the host's.
pub fn on_qemu() -> Result<()> {
    const ROUNDS: usize = 3;
    let folder = tempfile::tempdir()?;
    let rules = write_rules(folder.path())?;
    for build in [QemuBuild::Installed, QemuBuild::Newest] {
        let guest = Machine { build, files: jobs()?, ..Machine::new(KERNEL) }.boot()?;
        prepare(&guest)?;
        let time = |line: &str| {
            let start = Instant::now();
            guest.run(line).map(|_| start.elapsed().as_secs_f64() * 1e3)
        };
        let least = || {
            (0..ROUNDS).try_fold([f64::MAX; JOBS.len()], |least, _| {
                time_jobs(&guest, time)
                    .map(|times| std::array::from_fn(|job| least[job].min(times[job])))
            })
        };
        println!("\nQEMU {}, the least of {ROUNDS} runs", guest.hmp("info version")?);
        print_heading();
        let baseline = least()?;
        print_row("no guard", &baseline, None);
        for (name, words) in [STAGES[4], ("every open, filtered", STAGES[3].1)] {
            let mut stage = Command::new(stages());
            stage
                .arg(format!("qmp:{}", guest.qmp_socket().display()))
                .args(words.split(' '))
                .env("RULES", &rules);
            let mut stage = stage.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            Lines::new(stage.stdout.take().context("no output")?).until(|line| line == "ready")?;
            print_row(name, &least()?, Some(&baseline));
            stage.stdin.take().context("no input")?.write_all(b"end\n")?;
            ensure!(stage.wait()?.success(), "the guard failed");
        }
    }
    Ok(())
}
