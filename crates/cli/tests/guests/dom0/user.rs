//! User space, which is read through each process's own page tables.

use serde_json::Value;

use super::Stage;
use super::support::{LIGHT, Watching, run};
use crate::support::Result;
use crate::user::{listings, marks};

pub fn listings_checks_and_evidence(Stage { dom0, domain, target, .. }: &mut Stage<'_>) -> Result {
    let exoscope = |words: &str| {
        run(dom0, &format!("{} {target}", words.replace("check", &format!("check {LIGHT}"))))
    };
    marks::start_look_alikes(domain)?;
    listings::equal_the_guests_own(domain, &exoscope)?;
    let mut watching = Watching::attached(dom0, target)?;
    let marks = marks::leave(domain, &mut watching)?;
    let findings = marks.are_found(&exoscope, &mut watching)?;

    let deleted: &Value = findings.iter().find(|finding| finding["origin"] == "deleted").unwrap();
    let words =
        format!("extract --json {target} /tmp/{}.bin --pid {}", domain.name(), deleted["pid"]);
    assert_eq!(
        run(dom0, &words).clean_rows()[0]["sha256"],
        domain.run("sha256sum </bin/marks")?[..64]
    );
    marks.are_cleared(domain, &exoscope, &mut watching)?;
    watching.stop()
}
