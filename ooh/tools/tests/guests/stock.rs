//! The methods that need only the kernel, in guests of QEMU.

use exoscope_lab::ooh::{Kit, PREPARE_MEMORY};
use exoscope_lab::{Guest, Kernel, Machine, Scenes};

use crate::{COMMAND, Result, uses};

const METHODS: [&str; 3] = ["soft-dirty", "userfaultfd", "pagemap-scan"];

fn boot(kernel: Kernel) -> Result<Guest> {
    let kit = Kit::new(COMMAND, kernel)?;
    let guest =
        Machine { cpus: 2, mib: 512, files: kit.files()?, ..Machine::new(kernel) }.boot()?;
    guest.run(PREPARE_MEMORY)?;
    Ok(guest)
}

#[test]
fn every_stock_method_on_6_12() -> Result<()> {
    let (guest, mut scenes) = (&boot(Kernel::V6_12)?, Scenes::default());
    scenes.play("the best method is chosen and named", || {
        let expected = "soft-dirty    works\nuserfaultfd   works\npagemap-scan  works, and is chosen\n\
                        spml          no: the module ooh is not loaded\nepml          no: the module epml is not loaded";
        assert_eq!(guest.run("exoscope-ooh methods")?, expected);
        assert!(guest.run("OOH_METHOD=' Soft_Dirty' exoscope-ooh methods 1")?.starts_with("soft-dirty    works, and is"));
        for module in ["ooh", "epml"] {
            let refusal = guest.run(&format!("! insmod /fixtures/{module}.ko; dmesg | tail -n 1"))?;
            assert!(refusal.ends_with(&format!("{module}: this is no PVH or HVM guest of Xen")), "{refusal}");
        }
        Ok(())
    });
    scenes.play("no change is missed", || {
        let runs = [
            ("-s 1 -r 6", "soft-dirty userfaultfd soft-dirty"),
            ("-s 2 -r 6", "pagemap-scan pagemap-scan"),
            ("-o -s 3 -r 6", "userfaultfd soft-dirty"),
            ("-o -s 4 -r 6", "soft-dirty pagemap-scan"),
        ];
        uses::no_change_is_missed(guest, &runs)
    });
    scenes.play("bad arguments", || {
        let answers = guest.run("edges has_bad_arguments")?;
        let causes = [
            "EINVAL: -1 is no process id",
            "ESRCH: there is no process",
            r#"EINVAL: "pml\u{1b}" is no method"#,
            "EINVAL: the ranges are NULL",
            "EINVAL: the range 0x2000..0x1000 is empty",
            "EINVAL: the flags 0x6",
            "EINVAL: the tracker is NULL",
        ];
        assert!(
            answers.lines().count() == causes.len()
                && answers.lines().zip(causes).all(|(line, cause)| line.starts_with(cause)),
            "{answers}"
        );
        Ok(())
    });
    for scene in ["meets_execs", "meets_threads_and_signals"] {
        scenes.play(&format!("a start harms no process: {scene}"), || {
            assert_eq!(guest.run(&format!("edges {scene} pagemap-scan"))?, "status 15");
            Ok(())
        });
    }
    scenes.play("another namespace's /proc", || {
        let refusal = guest.run("edges has_a_foreign_proc")?;
        assert!(refusal.contains("or is another PID namespace's"), "{refusal}");
        Ok(())
    });
    scenes.play("a checkpoint whose parent is unknown is a full one", || {
        let (none, stale) = (
            "all, no parent has a mark",
            "all, the parent's mark is too old, or another tracker's",
        );
        assert_eq!(
            guest.run("edges loses_marks")?,
            [none, "some, complete", stale, none, stale, "some, complete"].join("\n")
        );
        Ok(())
    });
    scenes.play("a miss would be seen", || {
        let output = uses::run_long(guest, "! prove -b -r 4 pagemap-scan")?;
        assert!(output.contains("pagemap-scan missed page"), "{output}");
        Ok(())
    });
    for method in METHODS {
        scenes.play(&format!("odd processes, {method}"), || {
            uses::odd_processes_get_errors_or_answers(guest, method)
        });
        scenes.play(&format!("generations, {method}"), || {
            uses::the_collector_runs_generationally(guest, method)
        });
    }
    scenes.play("checkpoints", || uses::a_chain_of_checkpoints_is_restored(guest, "pagemap-scan"));
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn criu_and_the_collector_with_each_stock_method() -> Result<()> {
    let (guest, mut scenes) = (&boot(Kernel::V6_12)?, Scenes::default());
    for method in METHODS {
        scenes.play(&format!("checkpoints, {method}"), || {
            uses::a_chain_of_checkpoints_is_restored(guest, method)
        });
        scenes.play(&format!("gctest, {method}"), || {
            uses::the_collectors_own_test_passes(guest, method)
        });
    }
    scenes.play("gctest fails without libooh's reports", || {
        let output = uses::run_long(guest, "! BLIND=1 gctest")?;
        assert!(
            output.contains("libooh: pagemap-scan") && !output.contains("appears to work"),
            "{output}"
        );
        Ok(())
    });
    scenes.verdict()
}

#[test]
#[ignore = "slow"]
fn each_kernel_offers_what_it_has_and_misses_nothing() -> Result<()> {
    let mut scenes = Scenes::default();
    for (kernel, count) in [
        (Kernel::V5_10, 1),
        (Kernel::V6_1, 2),
        (Kernel::V6_12, 3),
        (Kernel::V6_12_RT, 3),
        (Kernel::V7, 3),
    ] {
        scenes.play(kernel.name, || {
            let guest = boot(kernel)?;
            let offered = guest.run("exoscope-ooh methods")?;
            assert_eq!(offered.matches("works").count(), count, "{offered}");
            let methods = METHODS[..count].iter();
            let runs: Vec<_> = methods
                .flat_map(|&method| [("-s 5 -r 60", method), ("-o -s 6 -r 60", method)])
                .collect();
            uses::no_change_is_missed(&guest, &runs)
        });
    }
    scenes.verdict()
}
