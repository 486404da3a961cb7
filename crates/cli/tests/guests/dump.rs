//! What is saved of a guest: its vCPUs' state, and its memory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::ops::ControlFlow;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use exoscope_lab::{Guest, Kernel, Machine, Monitor, Ram};
use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{Source, VirtAddr};
use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Action, tcflow};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::support::{Outcome, PROGRAM, Result, eventually, qmp, run};

/// Linux shows every CPU its IDT at the start of the entry area.
pub const IDT: u64 = 0xffff_fe00_0000_0000;

fn vcpus(target: impl AsRef<OsStr>) -> Result<Vec<Vcpu>> {
    let source = exoscope_sources::open(target.as_ref())?.source;
    eventually("it gives registers", || Ok(source.vcpus_without_pause()))
}

fn time_used(source: &Source) -> Duration {
    source.cpu_times().unwrap().iter().map(|time| time.used).sum()
}

/// A boot is slow, so one serves all that needs a monitor.
#[test]
fn a_guest_with_a_monitor_is_saved_and_always_runs_on() -> Result {
    let guest = Machine { cpus: 2, ram: Ram::Memfd, ..Machine::new(Kernel::V6_1) }.boot()?;
    populate(&guest)?;
    a_live_dump_is_read_and_described(&guest)?;
    a_pause_gives_qemus_own_bytes(&guest)?;
    a_pause_ends_however_the_dump_does(&guest)?;
    what_cannot_be_written_is_refused_before_any_pause(&guest)?;
    registers_are_the_kernels_and_times_move_only_while_it_runs(&guest)
}

fn registers_are_the_kernels_and_times_move_only_while_it_runs(guest: &Guest) -> Result {
    let memory = guest.memory()?;
    memory.look_up(&["_stext", "_etext"])?;
    let text = memory.symbol("_stext")?..memory.symbol("_etext")?;
    let idle = eventually("both vCPUs are idle", || {
        guest.qmp("stop", json!({}))?;
        let all = vcpus(qmp(guest))?;
        if all.iter().all(|vcpu| vcpu.is_halted == Some(true)) {
            return Ok(Some(all));
        }
        // It runs between the looks, or on a busy host it would never finish its work.
        guest.qmp("cont", json!({})).map(|_| None)
    })?;
    assert_eq!(Vec::from_iter(idle.iter().map(|vcpu| vcpu.index)), [0, 1]);
    for vcpu in &idle {
        assert_eq!(vcpu.idt_base, Some(VirtAddr(IDT)));
        assert_eq!((vcpu.interrupts_enabled, vcpu.in_smm), (Some(true), Some(false)));
        assert!(text.contains(&vcpu.instruction_pointer.unwrap().0), "{vcpu:?}");
    }
    let in_notes = idle.iter().map(|&vcpu| Vcpu { is_halted: None, in_smm: None, ..vcpu });
    assert_eq!(vcpus(guest.dump_elf()?)?, Vec::from_iter(in_notes));

    // The main thread writes QEMU's dump, and its time is not a vCPU's.
    let source = exoscope_sources::open(guest.name().as_ref())?.source;
    let before = time_used(&source);
    guest.dump_elf()?;
    assert_eq!(time_used(&source), before);
    guest.qmp("cont", json!({}))?;
    guest.run("workload storm &")?;
    eventually("its time moves", || {
        Ok((time_used(&source) > before + Duration::from_millis(200)).then_some(()))
    })
}

/// A folder for one dump.
struct Place {
    folder: TempDir,
    image: PathBuf,
}

impl Place {
    fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        Ok(Self { image: folder.path().join("image"), folder })
    }

    fn command(&self, words: &str, target: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(words.split(' ')).arg(target).arg(&self.image);
        command
    }

    fn run(&self, words: &str, target: impl AsRef<OsStr>) -> Outcome {
        Outcome::of(&mut self.command(words, target))
    }

    fn manifest(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.folder.path().join("image.manifest.json"))?)?)
    }

    fn is_empty(&self) -> bool {
        fs::read_dir(&self.folder).unwrap().next().is_none()
    }
}

fn runs(guest: &Guest) -> Result<bool> {
    Ok(guest.qmp("query-status", json!({}))?["running"] == true)
}

fn stops(guest: &Guest) -> Result<usize> {
    Ok(guest.events()?.iter().filter(|event| *event == "STOP").count())
}

fn first_word(program: &str, argument: impl AsRef<OsStr>) -> String {
    let stdout = Outcome::of(Command::new(program).arg(argument)).stdout;
    stdout.split_whitespace().next().unwrap().into()
}

/// The offset, physical address and size of each segment, by `readelf`.
fn segments(image: &Path) -> Vec<[u64; 3]> {
    let listing = Outcome::of(Command::new("readelf").args(["-lW"]).arg(image));
    assert_eq!((listing.status, listing.stderr.as_str()), (Some(0), ""));
    let loads = listing.stdout.lines().filter_map(|line| line.trim().strip_prefix("LOAD"));
    let hex = |word: &str| u64::from_str_radix(&word[2..], 16).unwrap();
    loads.map(|line| [0, 2, 3].map(|at| hex(line.split_whitespace().nth(at).unwrap()))).collect()
}

/// The guest must be paused.
fn assert_same_as_qemus_dump(guest: &Guest, image: &Path) -> Result {
    let reference = guest.dump_elf()?;
    let (ours, theirs) = (File::open(image)?, File::open(&reference)?);
    let (their_segments, mut compared) = (segments(&reference), 0);
    let [mut left, mut right] = [[0; 4096]; 2];
    for [offset, start, len] in segments(image) {
        for at in (start..start + len).step_by(4096) {
            let holds = |segment: &&[u64; 3]| (segment[1]..segment[1] + segment[2]).contains(&at);
            // Video memory hides the RAM here, if the machine has any.
            let Some([their_offset, their_start, _]) = their_segments.iter().find(holds) else {
                assert!((0xa_0000..0x10_0000).contains(&at), "invented: {at:#x}");
                continue;
            };
            ours.read_exact_at(&mut left, offset + (at - start))?;
            theirs.read_exact_at(&mut right, their_offset + (at - their_start))?;
            assert!(left == right || (0xa_0000..0x10_0000).contains(&at), "{at:#x} differs");
            compared += 4096;
        }
    }
    assert!(compared > 383 << 20, "only {compared} bytes");
    Ok(())
}

fn a_live_dump_is_read_and_described(guest: &Guest) -> Result {
    guest.run(r"printf 'evil\033[2J\302\233' >/proc/sys/kernel/hostname")?;
    let (place, before) = (Place::new()?, Timestamp::now() - Duration::from_millis(1));
    let mut row = Value::Null;
    assert_tasks(guest, false, || {
        // A socket that is only found gets a quarter of a second, too little on a busy host.
        row = place.run("dump --json", qmp(guest)).clean_rows().remove(0);
        Ok(run("ps --json", &place.image).clean_rows())
    })?;
    assert_eq!(stops(guest)?, 0);
    assert_modules(guest, &run("modules --json", &place.image).clean_rows())?;
    assert_eq!(run("info --json", &place.image).clean_rows()[0]["found_by"], "registers");

    let (manifest, file) = (place.manifest()?, place.image.metadata()?);
    let sha256 = first_word("sha256sum", &place.image);
    let fields = ["manifest_version", "file", "sha256", "size", "host", "vm", "kernel", "paused"];
    assert_eq!(
        json!(fields.map(|field| &manifest[field])),
        json!([
            1,
            "image",
            sha256,
            file.len(),
            first_word("uname", "-n"),
            guest.name(),
            guest.run("uname -r")?,
            false
        ])
    );
    assert_eq!(row["sha256"], sha256);
    let hostname = manifest["hostname"].as_str().unwrap();
    assert!(hostname.starts_with("evil") && !hostname.contains(char::is_control), "{hostname:?}");
    let time = |field: &str| manifest[field].as_str().unwrap().parse::<Timestamp>().unwrap();
    assert!(
        [before, time("started"), time("finished"), Timestamp::now()].is_sorted(),
        "{manifest}"
    );
    assert!(file.blocks() * 512 < file.len() / 2, "{file:?}");
    for entry in fs::read_dir(&place.folder)? {
        assert_eq!(entry?.metadata()?.mode() & 0o7777, 0o600);
    }
    Ok(())
}

fn a_pause_gives_qemus_own_bytes(guest: &Guest) -> Result {
    let place = Place::new()?;
    let saved = place.run("dump --pause", qmp(guest));
    assert!(saved.stderr.is_empty() && saved.stdout.contains(", paused for "), "{saved:?}");
    assert_eq!((stops(guest)?, runs(guest)?), (1, true));
    assert_eq!(place.manifest()?["paused"], true);

    guest.qmp("stop", json!({}))?;
    let descriptors =
        fs::read_dir(format!("/proc/{}/fd", guest.pid()))?.flatten().map(|fd| fd.path());
    let is_ram =
        |fd: &PathBuf| fd.read_link().is_ok_and(|to| to.to_string_lossy().contains("memfd"));
    let ram = descriptors.into_iter().find(is_ram).unwrap();
    let (place, backed) = (Place::new()?, ram.metadata()?.blocks());
    let row = place.run("dump --pause --json", qmp(guest)).clean_rows().remove(0);
    assert_eq!(
        json!([row["paused"], row["pause_seconds"], runs(guest)?]),
        json!([true, null, false])
    );
    assert_eq!(ram.metadata()?.blocks(), backed, "the host backs RAM that the guest never touched");
    assert_eq!(vcpus(&place.image)?, vcpus(qmp(guest))?);
    assert_same_as_qemus_dump(guest, &place.image)?;
    guest.qmp("cont", json!({})).map(drop)
}

/// `dump --pause`, on a terminal that takes no output. Its progress bar keeps it inside the pause.
struct Stalled {
    place: Place,
    child: Child,
    screen: File,
    terminal: File,
}

impl Stalled {
    fn start(guest: &Guest) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = File::from(openpt(flags)?);
        unlockpt(&screen)?;
        let terminal = File::from(ioctl_tiocgptpeer(&screen, flags)?);
        tcflow(&terminal, Action::OOff)?;
        let place = Place::new()?;
        let mut command = place.command("dump --pause", qmp(guest));
        command.env("TERM", "xterm").env_remove("NO_COLOR").process_group(0);
        let child = command.stdout(Stdio::null()).stderr(terminal.try_clone()?).spawn()?;
        // The file gets its size last of all that comes before the copy.
        eventually("the image has a size", || {
            let descriptors =
                fs::read_dir(format!("/proc/{}/fd", child.id()))?.flatten().map(|fd| fd.path());
            let is_image =
                |fd: &PathBuf| fd.read_link().is_ok_and(|to| to.starts_with(&place.folder));
            Ok(descriptors
                .filter(is_image)
                .find(|fd| fd.metadata().is_ok_and(|file| file.len() > 0)))
        })?;
        assert!(!runs(guest)? && !place.image.exists());
        Ok(Self { place, child, screen, terminal })
    }

    fn signal(&self, signal: Signal) -> Result {
        Ok(kill_process_group(Pid::from_child(&self.child), signal)?)
    }

    /// Lets it go on, and returns its status and what it showed.
    fn end(mut self) -> Result<(Option<i32>, String, Place)> {
        tcflow(&self.terminal, Action::OOn)?;
        drop(self.terminal);
        let mut shown = Vec::new();
        // A terminal with no writer left gives an error where a pipe would end.
        let _ = self.screen.read_to_end(&mut shown);
        Ok((self.child.wait()?.code(), String::from_utf8(shown)?, self.place))
    }
}

fn a_pause_ends_however_the_dump_does(guest: &Guest) -> Result {
    let dump = Stalled::start(guest)?;
    dump.signal(Signal::INT)?;
    let (status, shown, place) = dump.end()?;
    assert!(shown.contains("Copying") && shown.contains("interrupted"), "{shown:?}");
    assert_eq!((status, place.is_empty(), runs(guest)?), (Some(2), true, true));

    // The guest resumes as soon as the socket is free, however long the command has been dead.
    let dump = Stalled::start(guest)?;
    let other_client = UnixStream::connect(guest.qmp_socket())?;
    dump.signal(Signal::KILL)?;
    let (status, _, place) = dump.end()?;
    assert_eq!((status, runs(guest)?), (None, false));
    assert!(!place.image.exists());
    drop(other_client);
    eventually("the guest runs", || Ok(runs(guest)?.then_some(())))?;

    let dump = Stalled::start(guest)?;
    guest.qmp("cont", json!({}))?;
    let (status, shown, place) = dump.end()?;
    assert!(shown.contains("Hashing") && shown.contains("somebody resumed"), "{shown:?}");
    assert_eq!((status, &place.manifest()?["paused"]), (Some(0), &json!(false)));

    let (place, mut options) = (Place::new()?, exoscope::DumpOptions::default());
    options.pause = true;
    let target = qmp(guest);
    let panicked = std::panic::catch_unwind(|| {
        exoscope::dump(&target, &place.image, &options, |_| -> ControlFlow<()> {
            std::panic::resume_unwind(Box::new("the caller fails"))
        })
    });
    assert_eq!((panicked.is_err(), place.is_empty(), runs(guest)?), (true, true, true));
    Ok(())
}

fn what_cannot_be_written_is_refused_before_any_pause(guest: &Guest) -> Result {
    let (place, before) = (Place::new()?, stops(guest)?);
    let dump_to = |file: &Path| run(&format!("dump --pause {}", guest.name()), file);
    dump_to(place.folder.path()).assert_error("it is a folder");
    dump_to(&place.image.join("below")).assert_error("no such folder");
    dump_to(&place.image.join("")).assert_error("no such folder");
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        r#"ulimit -f 1000; exec "$@""#,
        "sh",
        PROGRAM,
        "dump",
        "--pause",
        guest.name(),
    ]);
    Outcome::of(limited.arg(&place.image)).assert_error("it needs up to 392 MiB");
    assert!(place.is_empty());
    for name in ["image", "image.manifest.json"] {
        let taken = place.folder.path().join(name);
        std::os::unix::fs::symlink("elsewhere", &taken)?;
        dump_to(&place.image).assert_error(&format!("{name}\": it exists already"));
        fs::remove_file(taken)?;
        assert!(place.is_empty());
    }
    assert_eq!(stops(guest)?, before);
    Ok(())
}

#[test]
fn private_ram_around_a_hole_is_saved_with_no_monitor() -> Result {
    let machine_type = "pc,max-ram-below-4g=256M";
    let machine = Machine {
        machine_type,
        ram: Ram::Private,
        monitor: Monitor::None,
        ..Machine::new(Kernel::V6_12)
    };
    let guest = machine.boot()?;
    let (place, copy) = (Place::new()?, Place::new()?);
    place.run("dump --pause", guest.name()).assert_error("needs a free QMP socket");
    assert_tasks(&guest, false, || {
        guest.qmp("stop", json!({}))?;
        place.run("dump --json", guest.name()).clean_rows();
        assert_same_as_qemus_dump(&guest, &place.image)?;
        guest.qmp("cont", json!({}))?;
        copy.run("dump --pause", &place.image).assert_error("a file cannot be paused");
        copy.run("dump --json", &place.image).clean_rows();
        Ok(run("ps --json", &copy.image).clean_rows())
    })
}

#[test]
fn a_guest_with_no_kernel_is_saved_until_it_goes() -> Result {
    let mut guest = Machine { kernel: None, mib: 64, ..Machine::new(Kernel::V6_1) }.start()?;
    let place = Place::new()?;
    let saved = place.run("dump", qmp(&guest));
    assert!(saved.status == Some(0) && saved.stderr.starts_with("warning: "), "{saved:?}");
    assert_eq!(place.manifest()?["kernel"], Value::Null);
    assert!(segments(&place.image).iter().map(|[_, _, len]| len).sum::<u64>() > 63 << 20);

    let dump = Stalled::start(&guest)?;
    guest.kill()?;
    let (status, shown, place) = dump.end()?;
    assert!(shown.contains("QEMU has exited"), "{shown:?}");
    assert_eq!((status, place.is_empty()), (Some(2), true));
    Ok(())
}
