//! `guard`. The same scenes play on QEMU and on Xen, and the guest's own errors are the oracle.

mod cache;
mod engines;
mod qemu;
mod uses;
mod xen;

use serde_json::Value;

use crate::bed::{Bed, Place, Running};
use crate::support::Result;

pub const MARKER: &str = "EXOSCOPE-LAB-MARKER";
/// In halves, so that no scanner takes this file for the test file.
const EICAR: [&str; 2] =
    [r"X5O!P%@AP[4\PZX54(P^)7CC)7}$EICAR-", "STANDARD-ANTIVIRUS-TEST-FILE!$H+H*"];
const REFUSED: &str = "EACCES";

pub fn rules() -> String {
    let eicar: String = EICAR.concat().bytes().map(|byte| format!("{byte:02x}")).collect();
    format!(
        r#"rule lab_marker {{ strings: $a = "{MARKER}" condition: $a }} rule eicar {{ strings: $a = {{ {eicar} }} condition: $a }}"#
    )
}

impl<'a> Bed<'a> {
    /// Puts the rules on the host, and mounts tmpfs at `/mem` and a device's ext4 at `/disk`.
    fn furnish(&self, device: &str) -> Result {
        self.write_rules(&rules())?;
        self.guest.run(exoscope_lab::LOAD_DRIVERS)?;
        self.guest.run("ln -s /proc/self/fd /dev/fd")?;
        self.guest.run(&format!("mkdir /mem /disk && mount -t tmpfs -o size=2g tmpfs /mem && mount -t ext4 {device} /disk"))?;
        self.guest.run(&format!("MARKER={MARKER} EICAR='{}''{}'", EICAR[0], EICAR[1])).map(drop)
    }

    fn rules_file(&self) -> String {
        match self.host {
            Place::Qemu(guest) => format!("{}/rules.yar", guest.folder().display()),
            Place::Xen(_) => "/rules.yar".into(),
        }
    }

    fn write_rules(&self, text: &str) -> Result {
        self.shell(&format!("echo '{text}' >{}", self.rules_file())).map(drop)
    }

    fn guard(&'a self, options: &str) -> Result<Running<'a>> {
        self.attach(&format!("guard --yara {} {options}", self.rules_file()))
    }

    /// Has the guest use files in each of some ways, and expects the same of all.
    #[track_caller]
    fn expect(&self, outcome: &str, ways: &str, paths: &str) {
        let said =
            self.guest.run(&format!("for way in {ways}; do uses $way {paths}; done")).unwrap();
        let count = ways.split(' ').count() * paths.split(' ').count();
        assert_eq!(Vec::from_iter(said.lines()), vec![outcome; count], "{ways} of {paths}");
    }

    fn chill(&self) -> Result {
        self.guest.run("sync; echo 3 >/proc/sys/vm/drop_caches").map(drop)
    }

    /// The kernel has no complaint about where its threads were sent.
    fn ensure_quiet_kernel(&self) -> Result {
        let complaints =
            self.guest.run("dmesg | grep -A20 -E 'WARNING|BUG|Oops|Call Trace' || true")?;
        assert_eq!(complaints, "");
        Ok(())
    }
}

impl Running<'_> {
    /// Stops it, and returns its totals.
    fn totals(&mut self) -> Result<Value> {
        self.stop()?;
        Ok(self.of_kind("totals").remove(0))
    }

    /// Stops it, and expects every file to have had a verdict.
    fn finish(&mut self) -> Result<Value> {
        let totals = self.totals()?;
        assert_eq!((self.of_kind("unscanned"), &totals["unscanned"]), (Vec::new(), &0.into()));
        Ok(totals)
    }
}
