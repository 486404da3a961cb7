//! What `xl dump-core` and `xl save` write is read in dom0.

use serde_json::json;

use super::Stage;
use super::support::run;
use crate::support::{Result, has};

/// The guest is gone once it has been saved.
pub fn core_and_save_are_read(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, .. } = stage;
    let (mut programs, modules) = (domain.tasks()?, domain.modules()?);
    programs.retain(|task| task.pid != 2 && task.ppid != 2);
    assert!(programs.len() > 5);
    for (command, source) in [("dump-core", "Xen core dump"), ("save", "saved Xen domain")] {
        println!("xl {command}");
        // Of an HVM guest, `dump-core` tries each frame below 4 GiB, which takes many minutes here.
        let job = format!("xl {command} {} /tmp/image >/dev/null; echo $?", domain.name());
        assert_eq!(dom0.run_slowly(&job)?, "0");
        // A guest freezes its processes to be saved, so their states are not compared.
        let rows = run(dom0, "ps --threads --json /tmp/image").clean_rows();
        for task in &programs {
            let fields =
                json!({"tid": task.tid, "ppid": task.ppid, "uid": task.uid, "name": task.name});
            assert!(rows.iter().any(|row| has(row, &fields)), "{task:?}");
        }
        let rows = run(dom0, "modules --json /tmp/image").clean_rows();
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| json!([row["name"], row["base"]]))),
            Vec::from_iter(modules.iter().map(|module| json!([module.name, module.address])))
        );
        let info = run(dom0, "info --json /tmp/image").rows().remove(0);
        assert!(info["source"].as_str().unwrap().starts_with(source), "{info}");
        let check = run(dom0, "check --json /tmp/image");
        dom0.run("rm /tmp/image")?;
        assert_eq!((check.status, check.stdout.as_str()), (Some(0), ""), "{check:?}");
    }
    Ok(())
}
