//! Guest addresses. A guest chooses them, so their arithmetic wraps and never panics.

use std::fmt;
use std::ops::{Add, Sub};

/// The size of the smallest page that any guest has. Memory is read in parts of this size.
pub const PAGE_SIZE: u64 = 4096;

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u64);

        impl $name {
            /// Whether this is address zero.
            #[inline]
            pub fn is_null(self) -> bool {
                self.0 == 0
            }

            /// How far into its page this address lies.
            #[inline]
            pub fn page_offset(self) -> u64 {
                self.0 % PAGE_SIZE
            }
        }

        impl Add<u64> for $name {
            type Output = Self;
            #[inline]
            fn add(self, bytes: u64) -> Self {
                Self(self.0.wrapping_add(bytes))
            }
        }

        impl Sub<u64> for $name {
            type Output = Self;
            #[inline]
            fn sub(self, bytes: u64) -> Self {
                Self(self.0.wrapping_sub(bytes))
            }
        }

        impl Sub for $name {
            type Output = u64;
            #[inline]
            fn sub(self, start: Self) -> u64 {
                self.0.wrapping_sub(start.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

address! {
    /// An address of the kind that the guest's page tables hold.
    PhysAddr
}

address! {
    /// An address of the kind that the guest's code uses.
    VirtAddr
}
