//! Bounds the work of walks that lie within walks, each of which is within its own limit.

use std::cell::Cell;

use crate::Damage;

/// Some seconds of reading.
const STEPS: usize = 1 << 24;

/// What one reader may still do in its look.
#[derive(Default)]
pub(crate) struct Allowance {
    spent: Cell<usize>,
}

impl Allowance {
    pub fn spend(&self, steps: usize) -> Result<(), Damage> {
        self.spent.set(self.spent.get().saturating_add(steps));
        if self.spent.get() > STEPS { Err(Damage::TooLong(STEPS)) } else { Ok(()) }
    }
}
