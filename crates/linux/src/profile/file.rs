//! The files that serve as profiles, told apart by their content.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use exoscope_packing::Packing;
use exoscope_types::{SymbolTable, Types, btf_of_dwarf};
use object::elf::{FileHeader32, FileHeader64};
use object::read::elf::{ElfFile, FileHeader};
use object::{CompressionFormat, LittleEndian, Object, ObjectSection, ObjectSymbol};

use super::{Contents, Profile};
use crate::GuestText;

/// A distribution's `vmlinux` has under 1 GiB with its DWARF, and a symbol table under 100 MiB.
const MAX_BYTES: u64 = 2 << 30;
const MAX_UNPACKED: u64 = 512 << 20;
const MAX_BANNER: usize = 512;
/// `KSYM_NAME_LEN` is 512. A distribution's kernel has some 5 MiB of names.
const MAX_NAME: usize = 4096;
const MAX_NAMES: usize = 128 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// The assembler's labels, and what `scripts/kallsyms.c` leaves out too.
const IGNORED: [&str; 7] =
    ["$", ".L", "__crc_", "__kstrtab", "__ksymtab", "__efistub_", "__kvm_nvhe_"];

/// Why a file cannot serve as a profile.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// It cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is something else, which this says.
    #[error("it is {0}")]
    NoProfile(&'static str),
    /// It is larger than any profile.
    #[error("it exceeds the limit of {0} MiB")]
    TooLarge(u64),
    /// It is a profile, but not whole.
    #[error("its {0} is cut off or damaged: {1}")]
    Damaged(&'static str, String),
}

impl Profile {
    /// Reads raw BTF, a `vmlinux` that has BTF or DWARF, or one of Volatility 3's symbol tables. The
    /// first and the last may be packed with gzip, bzip2, xz, zstd or lz4.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ProfileError> {
        let file = File::open(&path)?;
        if file.metadata()?.len() > MAX_BYTES {
            return Err(ProfileError::TooLarge(MAX_BYTES >> 20));
        }
        let mut file = BufReader::new(file);
        let head = file.fill_buf()?.to_vec();
        let (reader, limit): (Box<dyn Read>, _) = match Packing::of(&head) {
            Some(packing) => (packing.decoder(file)?, MAX_UNPACKED),
            None => (Box::new(file), form(&head).map(|_| MAX_BYTES)?),
        };
        let mut bytes = Vec::new();
        if reader.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
            return Err(ProfileError::TooLarge(limit >> 20));
        }
        Self::parse(path.as_ref().as_os_str().as_encoded_bytes().into(), &bytes)
    }

    /// The same of a file's bytes, once they are unpacked.
    #[doc(hidden)]
    pub fn parse(name: GuestText, bytes: &[u8]) -> Result<Self, ProfileError> {
        let mut contents = Contents { name, btf: Vec::new(), symbols: Vec::new(), banner: None };
        form(bytes)?(bytes, &mut contents)?;
        contents.symbols.sort_by_key(|symbol| symbol.0);
        let profile = Self(Arc::new(contents));
        let types = Types::from_btf(profile.clone())
            .map_err(|error| ProfileError::Damaged("BTF", error.to_string()))?;
        match types.structure("task_struct") {
            Ok(_) => Ok(profile),
            Err(_) => Err(ProfileError::NoProfile(
                "a description of something else than a whole Linux kernel",
            )),
        }
    }
}

type Reader = fn(&[u8], &mut Contents) -> Result<(), ProfileError>;

fn form(head: &[u8]) -> Result<Reader, ProfileError> {
    let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start();
    Err(ProfileError::NoProfile(match head {
        [0x9f, 0xeb, ..] => return Ok(read_btf),
        [0x7f, b'E', b'L', b'F', 1, ..] => return Ok(read_elf::<FileHeader32<LittleEndian>>),
        [0x7f, b'E', b'L', b'F', ..] => return Ok(read_elf::<FileHeader64<LittleEndian>>),
        _ if text.starts_with(b"{") => return Ok(read_table),
        [] => "empty",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            "text in UTF-16, and a symbol table must be in UTF-8"
        }
        [b'P', b'K', 3, 4, ..] => "a ZIP archive, such as a profile of Volatility 2's",
        [b'!', b'<', b'a', b'r', ..] | [0xed, 0xab, 0xee, 0xdb, ..] => {
            "a package, from which the vmlinux must be unpacked"
        }
        _ if head.get(257..262) == Some(b"ustar") => {
            "a tar archive, from which the profile must be unpacked"
        }
        [b'M', b'Z', ..] => "a kernel that is packed for booting, and has no DWARF",
        _ => "neither BTF, a vmlinux nor a Volatility symbol table",
    }))
}

fn read_btf(bytes: &[u8], contents: &mut Contents) -> Result<(), ProfileError> {
    contents.btf = bytes.into();
    Ok(())
}

fn read_table(bytes: &[u8], contents: &mut Contents) -> Result<(), ProfileError> {
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    let table =
        SymbolTable::parse(json).map_err(|error| ProfileError::Damaged("symbol table", error))?;
    let symbols = table.symbols.into_iter().filter(|(name, _)| is_wanted(name));
    contents.symbols = symbols.map(|(name, address)| (address, name.as_str().into())).collect();
    contents.banner =
        table.banner.and_then(|text| BASE64_STANDARD.decode(text).ok()).map(|text| banner(&text));
    contents.btf = table.btf;
    Ok(())
}

fn read_elf<Header: FileHeader>(bytes: &[u8], contents: &mut Contents) -> Result<(), ProfileError> {
    let file = ElfFile::<Header>::parse(bytes)
        .map_err(|error| ProfileError::Damaged("ELF file", error.to_string()))?;
    let section = |name: &str| {
        file.section_by_name(name).and_then(|section| section.data().ok()).unwrap_or_default()
    };
    let packing = file
        .section_by_name(".debug_info")
        .and_then(|section| section.compressed_file_range().ok());
    contents.btf = match (section(".BTF"), packing.map(|range| range.format)) {
        ([], None) => {
            return Err(ProfileError::NoProfile("an ELF file that has neither BTF nor DWARF"));
        }
        ([], Some(CompressionFormat::None)) => {
            btf_of_dwarf(section, if file.is_64() { 8 } else { 4 })
                .map_err(|error| ProfileError::Damaged("DWARF", error))?
        }
        ([], Some(_)) => {
            let what = "an ELF file with packed DWARF, which `objcopy --decompress-debug-sections` unpacks";
            return Err(ProfileError::NoProfile(what));
        }
        (btf, _) => btf.into(),
    };
    // Any number of symbols can share one long name.
    let mut room = MAX_NAMES;
    for symbol in file.symbols() {
        let name = symbol.name_bytes().unwrap_or_default();
        room = (room.checked_sub(name.len()).filter(|_| name.len() <= MAX_NAME)).ok_or(
            ProfileError::NoProfile(
                "an ELF file whose symbols have longer names than any kernel's",
            ),
        )?;
        let (Ok(name), Some(index)) = (str::from_utf8(name), symbol.section_index()) else {
            continue;
        };
        let home = file.section_by_index(index);
        // What lies in a section that is not loaded has an offset for an address.
        let is_loaded = home
            .as_ref()
            .is_ok_and(|home| home.address() != 0 || home.name() == Ok(".data..percpu"));
        if is_loaded && is_wanted(name) {
            contents.symbols.push((symbol.address(), name.into()));
        }
        if let (Ok(home), "linux_banner") = (home, name) {
            contents.banner =
                home.data_range(symbol.address(), symbol.size()).ok().flatten().map(banner);
        }
    }
    Ok(())
}

fn is_wanted(name: &str) -> bool {
    !name.is_empty() && !IGNORED.iter().any(|prefix| name.starts_with(prefix))
}

fn banner(bytes: &[u8]) -> GuestText {
    GuestText::from_c(&bytes[..bytes.len().min(MAX_BANNER)]).as_bytes().trim_ascii_end().into()
}
