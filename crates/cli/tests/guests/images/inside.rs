//! What is taken inside a guest, and comes out on a disk: `/proc/vmcore` and LiME's images.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use exoscope_lab::imagers::{makedumpfile, pack_with_avml};
use exoscope_lab::{Guest, Kernel, LOAD_DRIVERS, Machine};
use serde_json::{Value, json};

use super::{assert_cuts_are_told, assert_named_and_clean, host};
use crate::oracle::{assert_modules, populate};
use crate::support::{Outcome, PROGRAM, Result, run};

/// Boots a machine with its disks' drivers, and with the command and its libraries.
pub fn with_exoscope(mut machine: Machine) -> Result<Guest> {
    let root = tempfile::tempdir()?;
    let copy = r#"mkdir "$2/bin"; strip "$1" -o "$2/bin/exoscope"
        cp --parents -L $(ldd "$1" | grep -o '/[^ ]*') "$2""#;
    host(copy, &[PROGRAM.as_ref(), root.path()]);
    machine.files.push(machine.kernel.unwrap().drivers()?);
    machine.files.extend(fs::read_dir(&root)?.map(|entry| entry.unwrap().path()));
    let guest = machine.boot()?;
    guest.run(&format!("cp -r /drivers /spare; {LOAD_DRIVERS}; mv /spare/* /drivers"))?;
    Ok(guest)
}

pub fn rows(guest: &Guest, words: &str) -> Result<Vec<Value>> {
    let text = guest.run(&format!("exoscope {words}"))?;
    Ok(text.lines().map(|line| serde_json::from_str(line).expect(&text)).collect())
}

struct Disk(tempfile::NamedTempFile);

impl Disk {
    fn new() -> Result<Self> {
        let file = tempfile::NamedTempFile::new()?;
        file.as_file().set_len(2 << 30)?;
        Ok(Self(file))
    }

    fn arguments(&self) -> Vec<String> {
        vec![
            "-drive".into(),
            format!("if=virtio,format=raw,cache=unsafe,file={}", self.0.path().display()),
        ]
    }

    /// Brings out what a command of the guest's prints.
    fn capture(&self, guest: &Guest, command: &str) -> Result<PathBuf> {
        let copy = format!(
            "{{ {command} >&7; awk '/^pos/ {{print $2}}' /proc/self/fdinfo/7; }} 7>/dev/vda"
        );
        let size: u64 = guest.run_slowly(&copy)?.parse()?;
        let image = guest.folder().join("captured");
        host(&format!(r#"head -c {size} "$1" >"$2""#), &[self.0.path(), &image]);
        Ok(image)
    }
}

/// What the guest said of its programs and modules, before it was past saying anything.
struct Known {
    programs: Vec<Value>,
    modules: Vec<Value>,
}

impl Known {
    fn ask(guest: &Guest) -> Result<Self> {
        let mut tasks = guest.tasks()?;
        tasks.retain(|task| task.pid != 2 && task.ppid != 2 && task.name != "cat");
        let modules = guest.modules()?.into_iter();
        Ok(Self {
            programs: tasks
                .iter()
                .map(|task| json!([task.tid, task.ppid, task.uid, task.name]))
                .collect(),
            modules: modules
                .map(|module| json!([module.name, module.size, module.address]))
                .collect(),
        })
    }

    #[track_caller]
    fn assert_in(&self, list: impl Fn(&str) -> Vec<Value>) {
        let pick = |words, fields: &[&str]| -> Vec<Value> {
            let pick = |row: &Value| fields.iter().map(|&field| row[field].clone()).collect();
            list(words).iter().map(pick).collect()
        };
        let tasks = pick("ps --threads --json", &["tid", "ppid", "uid", "name"]);
        assert!(
            self.programs.len() > 5 && self.programs.iter().all(|task| tasks.contains(task)),
            "{tasks:?}"
        );
        let mut modules = pick("modules --json", &["name", "size", "base"]);
        modules.retain(|module| module[0] != "lime");
        assert_eq!(modules, self.modules);
    }
}

#[test]
#[ignore = "slow"]
fn a_crashed_kernel_is_read_in_proc_vmcore_and_in_makedumpfiles_forms() -> Result {
    let (kernel, disk) = (Kernel::V6_12, Disk::new()?);
    let guest = with_exoscope(Machine {
        mib: 1024,
        kernel_arguments: "crashkernel=384M",
        qemu_arguments: disk.arguments(),
        files: vec![kernel.files()?.vmlinuz],
        ..Machine::new(kernel)
    })?;
    populate(&guest)?;
    let known = Known::ask(&guest)?;
    guest.crash_into_kdump("drivers lib lib64")?;
    known.assert_in(|words| rows(&guest, &format!("{words} /proc/vmcore")).unwrap());
    guest.run(LOAD_DRIVERS)?;
    let vmcore = disk.capture(&guest, "dd if=/proc/vmcore bs=1M 2>/dev/null")?;
    known.assert_in(|words| run(words, &vmcore).clean_rows());
    assert_named_and_clean(&vmcore, "ELF dump");
    assert_eq!(run("check --json", &vmcore).rows()[0]["message"], "sysrq triggered crash");

    for (options, source) in [
        ("-c -d 1", "kdump (zlib)"),
        ("-l -d 31", "kdump (LZO)"),
        ("-z -d 31", "kdump (zstd)"),
        ("-d 0", "kdump (not compressed)"),
        ("-E -d 31", "ELF dump"),
        ("-F -l -d 31", "kdump (LZO), flattened"),
        ("-F -E -d 31", "ELF dump, flattened"),
    ] {
        println!("makedumpfile {options}");
        let image = convert(&vmcore, options)?;
        known.assert_in(|words| run(words, &image).rows());
        assert_named_and_clean(&image, source);
        let listing = run("ps --json", &image);
        assert_eq!(
            listing.stderr.contains("were filtered out"),
            options.ends_with("31"),
            "{listing:?}"
        );
        // The first process's arguments lie in a page of user space, which level 31 leaves out.
        // As ELF, it leaves out only long runs.
        match listing.rows()[0]["cmdline"].as_str() {
            Some(words) => {
                assert_eq!(words, "/bin/busybox sh /init");
                assert!(options.contains("-E") || !options.ends_with("31"));
            }
            None => assert!(options.ends_with("31"), "{listing:?}"),
        }
        assert_cuts_are_told(&image)?;
    }
    Ok(())
}

fn convert(vmcore: &Path, options: &str) -> Result<PathBuf> {
    let (image, mut command) = (vmcore.with_file_name("converted"), makedumpfile()?);
    let _ = fs::remove_file(&image);
    command.args(options.split(' ')).arg(vmcore);
    if options.starts_with("-F") {
        command.stdout(File::create(&image)?);
    } else {
        command.arg(&image);
    }
    let outcome = Outcome::of(&mut command);
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
    Ok(image)
}

/// Nothing in the file says that another range would follow.
#[test]
fn a_lime_image_that_lacks_its_last_range_is_not_called_clean() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let (ram, image) = (fs::read(guest.dump_raw(384)?)?, guest.folder().join("lime"));
    for (mib, status) in [(384, 0), (360, 2)] {
        let header = [0x1_4c69_4d45, 0, (mib << 20) - 1, 0].map(u64::to_le_bytes).concat();
        fs::write(&image, [&header, &ram[..(mib << 20) as usize]].concat())?;
        let check = run("check", &image);
        assert_eq!(check.status, Some(status), "{check:?}");
    }
    Ok(())
}

#[test]
#[ignore = "slow"]
fn limes_three_forms_and_avmls_are_read() -> Result {
    let (kernel, disk) = (Kernel::V6_1, Disk::new()?);
    let guest = Machine {
        machine_type: "q35,max-ram-below-4g=256M",
        mib: 256,
        qemu_arguments: disk.arguments(),
        files: vec![kernel.drivers()?, kernel.lime()?],
        ..Machine::new(kernel)
    }
    .boot()?;
    populate(&guest)?;
    assert_modules(&guest, &run("modules --json", guest.name()).clean_rows())?;
    guest.run(LOAD_DRIVERS)?;
    let known = Known::ask(&guest)?;
    let assert_read = |image: &Path, source: &str| {
        known.assert_in(|words| run(words, image).rows());
        assert_named_and_clean(image, source);
    };
    for (options, source) in [
        ("format=raw", "raw memory"),
        ("format=padded", "raw memory"),
        ("format=lime compress=1", "LiME image, zlib"),
        ("format=lime", "LiME image"),
    ] {
        println!("LiME with {options}");
        let take =
            format!("insmod /fixtures/lime.ko path=/proc/self/fd/1 timeout=0 {options} | cat");
        assert_read(&disk.capture(&guest, &take)?, source);
        guest.run("rmmod lime")?;
    }
    let [lime, avml] = ["captured", "avml"].map(|name| guest.folder().join(name));
    pack_with_avml(&lime, &avml)?;
    assert_read(&avml, "AVML image");
    [lime, avml].iter().try_for_each(|image| assert_cuts_are_told(image))
}
