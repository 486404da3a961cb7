//! What a guest's module and the service say to each other. All numbers are little-endian.
//!
//! A request is two 32-bit words: the version and the order. It names no domain, size or address.
//! Only a fetch is answered: the version and a status in 32 bits each, a count in 64, and so many pairs
//! of 64-bit words. Each pair is an index into the bitmap of frames, and the word there.

use anyhow::{Result, bail};

/// In the guest's part of XenStore.
pub const FOLDER: &str = "data/exoscope-ooh";
pub const REQUEST_SIZE: usize = 8;
const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Eq)]
pub enum Order {
    /// Send the dirty frames, and empty the log.
    Fetch,
    /// Nothing is tracked any more.
    Stop,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    /// The words of the bitmap that are not zero, each after its index.
    Frames(Vec<[u64; 2]>),
    /// Writes were missed, but from now on none is.
    Restarted,
    /// The log cannot be had, for this reason, which the guest is not told.
    Taken(String),
}

impl Order {
    pub fn parse(request: [u8; REQUEST_SIZE]) -> Result<Self> {
        let words = u64::from_le_bytes(request);
        match (words as u32, words >> 32) {
            (VERSION, 1) => Ok(Self::Fetch),
            (VERSION, 2) => Ok(Self::Stop),
            (VERSION, order) => bail!("it gave the unknown order {order}"),
            (version, _) => bail!("its module speaks protocol {version}, not {VERSION}"),
        }
    }
}

impl Answer {
    pub fn bytes(&self) -> Vec<u8> {
        let (status, pairs): (u64, &[_]) = match self {
            Self::Frames(pairs) => (0, pairs),
            Self::Restarted => (1, &[]),
            Self::Taken(_) => (2, &[]),
        };
        let header = [status << 32 | u64::from(VERSION), pairs.len() as u64];
        let words: Vec<_> =
            header.iter().chain(pairs.as_flattened()).map(|word| word.to_le_bytes()).collect();
        words.into_flattened()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_two_requests_are_obeyed(request in prop::array::uniform8(prop_oneof![6 => Just(0), 2 => 1..4_u8, 1 => any::<u8>()])) {
            let expected = match request {
                [1, 0, 0, 0, 1, 0, 0, 0] => Some(Order::Fetch),
                [1, 0, 0, 0, 2, 0, 0, 0] => Some(Order::Stop),
                _ => None,
            };
            prop_assert_eq!(Order::parse(request).ok(), expected);
        }
    }
}
