//! A fuzz target for each parser. `PARSER` names it, and an image's seed is written to `CORPUS`.

#![no_main]

#[path = "../../crates/sources/tests/images/samples.rs"]
mod samples;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use exoscope_linux::Profile;
use libfuzzer_sys::{Corpus, fuzz_target};

use self::samples::{FORMATS, Ram};

/// The seed of an image's parser, or nothing for a profile's.
static SEED: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| {
    let name = env::var("PARSER").expect("PARSER names a parser");
    let write = FORMATS.iter().find(|format| format.0 == name).map(|format| format.1);
    assert!(write.is_some() || ["btf", "dwarf", "isf"].contains(&&*name), "no parser {name}");
    write.map(|write| write(&Ram::from([(0, 1), (1, 2), (5, 3)])))
});

fn plant() {
    if let Some(seed) = &*SEED {
        let corpus = env::var("CORPUS").expect("CORPUS names a folder");
        fs::write(Path::new(&corpus).join("seed"), seed).expect("the seed can be written");
    }
}

fn read_image(bytes: &[u8]) {
    let Ok(source) = exoscope_sources::open_bytes(bytes.into()) else { return };
    for memory in source.layouts.iter().take(2) {
        for range in memory.ranges().into_iter().take(16) {
            let _ = memory.read(range.start, &mut [0; 3 << 12]);
            let _ = memory.read(range.end - 1, &mut [0]);
        }
    }
}

fuzz_target!(init: plant(), |bytes: &[u8]| -> Corpus {
    match &*SEED {
        // Another magic is another parser's.
        Some(seed) if !bytes.starts_with(&seed[..3]) => return Corpus::Reject,
        Some(_) => read_image(bytes),
        None => drop(Profile::parse("".into(), bytes)),
    }
    Corpus::Keep
});
