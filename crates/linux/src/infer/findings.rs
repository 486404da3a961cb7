//! The members that have been accepted, each with its evidence.

use exoscope_types::{Shape, Sketch};

use super::Evidence;
use crate::Origin;
use crate::knowledge::Version;

pub(super) struct Findings<'e, 'a> {
    pub evidence: &'e Evidence<'e, 'a>,
    pub version: Version,
    pub sketch: Sketch,
    pub origins: Vec<Origin>,
}

impl<'e, 'a> Findings<'e, 'a> {
    pub fn new(evidence: &'e Evidence<'e, 'a>, version: Version) -> Self {
        Self { evidence, version, sketch: Sketch::default(), origins: Vec::new() }
    }

    /// Takes a member, and returns its offset.
    pub fn accept(&mut self, path: &'static str, offset: u64, shape: Shape, why: &str) -> u64 {
        self.note(path, offset, why);
        self.fixed(path, offset, shape);
        offset
    }

    /// Says where a member was found that the sketch has in another form.
    pub fn note(&mut self, path: &str, offset: u64, why: &str) {
        self.origins.push(Origin::new(path, offset, why));
    }

    /// Takes a member that no release has moved, or that an accepted one vouches for.
    pub fn fixed(&mut self, path: &'static str, offset: u64, shape: Shape) {
        self.sketch.member(path, offset, shape);
    }

    pub fn long(&self) -> Shape {
        Shape::Integer(self.evidence.word)
    }
}
