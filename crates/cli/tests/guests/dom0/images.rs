//! What `xl dump-core` and `xl save` write is read in dom0.

use super::Stage;
use super::support::run;
use crate::oracle::{assert_modules, assert_tasks};
use crate::support::Result;

pub fn core_and_save_are_read(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, .. } = stage;
    for (command, source) in [("dump-core", "Xen core dump"), ("save -c", "saved Xen domain")] {
        assert_tasks(domain, false, || {
            dom0.run_long(&format!("xl {command} {} /tmp/image", domain.name()))?;
            Ok(run(dom0, "ps --json /tmp/image").clean_rows())
        })?;
        assert_modules(domain, &run(dom0, "modules --json /tmp/image").clean_rows())?;
        let info = run(dom0, "info --json /tmp/image").rows().remove(0);
        assert!(info["source"].as_str().unwrap().starts_with(source), "{info}");
        let check = run(dom0, "check --json /tmp/image");
        assert_eq!((check.status, check.stdout.as_str()), (Some(0), ""), "{check:?}");
        dom0.run("rm /tmp/image")?;
    }
    domain.xl("destroy").map(drop)
}
