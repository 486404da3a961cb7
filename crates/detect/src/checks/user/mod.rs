//! The checks of user space.

use super::Runner;

pub(super) fn all() -> Vec<Runner> {
    Vec::new()
}
