//! A guest that is watched, under either hypervisor, and what is expected of its marks.

use exoscope_lab::{Edit, KernelMemory, Shell, Words};
use serde_json::Value;

use crate::support::{Outcome, Records, Result, has};

/// The least that shows a mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    Itself,
    File,
    Baseline,
}

#[derive(Debug)]
pub struct Mark {
    /// What its one finding has.
    pub fields: Value,
    pub proof: Proof,
    pub edit: Edit,
}

impl Mark {
    pub fn new(edit: Edit, fields: Value) -> Self {
        Self { fields, proof: Proof::Itself, edit }
    }

    /// One that the guest has made, or that comes with another.
    pub fn seen(fields: Value) -> Self {
        Self::new(Edit::default(), fields)
    }

    pub fn needing(self, proof: Proof) -> Self {
        Self { proof, ..self }
    }
}

pub struct Stage<'a, W> {
    pub guest: &'a Shell,
    pub memory: KernelMemory<'a, W>,
    pub records: &'a mut Records,
    /// Runs `exoscope check --json` with more words.
    check: &'a dyn Fn(&str) -> Outcome,
    kernel_file: &'a str,
}

impl<'a, W: Words> Stage<'a, W> {
    pub fn new(
        guest: &'a Shell,
        memory: KernelMemory<'a, W>,
        records: &'a mut Records,
        check: &'a dyn Fn(&str) -> Outcome,
        kernel_file: &'a str,
    ) -> Result<Self> {
        memory.prepare_marks(
            &[
                super::code::SYMBOLS,
                super::data::SYMBOLS,
                super::machine::SYMBOLS,
                super::privileges::SYMBOLS,
            ]
            .concat(),
        )?;
        Ok(Self { guest, memory, records, check, kernel_file })
    }

    /// Expects a finding for each mark and no other, from cold checks and the watch, and undoes them.
    pub fn expect(&mut self, marks: Vec<Mark>) -> Result {
        self.expect_until(marks, "true")
    }

    /// The same, where it takes a command to end some.
    pub fn expect_until(&mut self, marks: Vec<Mark>, command: &str) -> Result {
        let mut cold = Vec::new();
        for (proof, words) in [
            (Proof::Itself, String::new()),
            (Proof::File, format!(" --kernel {}", self.kernel_file)),
        ] {
            if marks.iter().any(|mark| mark.proof == proof) {
                let outcome = (self.check)(&words);
                assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(1), ""), "{outcome:?}");
                assert_found(&outcome.rows(), &marks, proof);
                cold.extend(outcome.rows());
            }
        }
        let live =
            marks.iter().map(|_| self.records.next("finding")).collect::<Result<Vec<_>>>()?;
        assert_found(&live, &marks, Proof::Baseline);
        let is_live = |record: &Value| live.iter().any(|finding| finding["id"] == record["id"]);
        assert!(cold.iter().all(is_live), "{cold:#?} {live:#?}");

        self.undo(marks)?;
        self.guest.run(command)?;
        for _ in &live {
            let cleared = self.records.next("cleared")?;
            assert!(
                is_live(&cleared),
                "{:?}",
                self.records.seen.iter().find(|record| record["id"] == cleared["id"])
            );
        }
        Ok(())
    }

    pub fn undo(
        &self,
        marks: impl IntoIterator<Item = Mark, IntoIter: DoubleEndedIterator>,
    ) -> Result {
        marks.into_iter().rev().try_for_each(|mark| self.memory.undo(mark.edit))
    }

    /// Expects that nothing is found now, and that the watch has found nothing but the marks.
    pub fn assert_clean(&self) {
        assert_eq!((self.check)("").clean_rows(), [Value::Null; 0]);
        let [found, cleared] = ["finding", "cleared"].map(|kind| self.records.of_kind(kind));
        assert_eq!(found.len(), cleared.len(), "{found:#?}");
    }

    /// The address of a member of the structure that has this symbol.
    pub fn member(&self, symbol: &str, structure: &str, member: &str) -> Result<u64> {
        Ok(self.memory.symbol(symbol)? + self.memory.offset(structure, member)?)
    }
}

#[track_caller]
pub fn assert_found(findings: &[Value], marks: &[Mark], proof: Proof) {
    let expected: Vec<&Value> =
        marks.iter().filter(|mark| mark.proof <= proof).map(|mark| &mark.fields).collect();
    let missing: Vec<_> = expected
        .iter()
        .filter(|fields| !findings.iter().any(|finding| has(finding, fields)))
        .collect();
    let others: Vec<_> = findings
        .iter()
        .filter(|finding| !expected.iter().any(|fields| has(finding, fields)))
        .collect();
    assert!(
        missing.is_empty() && findings.len() == expected.len(),
        "with {proof:?}, missing {missing:#?}, and found besides {others:#?}"
    );
}

pub fn hex(address: u64) -> String {
    format!("{address:#x}")
}
