//! Files that users take for memory are named for what they are.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::host;
use crate::support::{PROGRAM, Result, run};

#[test]
fn disks_and_archives_are_named() -> Result {
    let folder = tempfile::tempdir()?;
    let disk = |format: &str| format!(r#"qemu-img create -f {format} "$1" 64M"#);
    let archive = |packer: &str| format!(r#"head -c 3M "$2" | {packer} >"$1""#);
    for (index, (make, cause)) in [
        (disk("qcow2"), "a qcow2 disk image, with no snapshot"),
        (disk("vmdk"), "a VMDK disk image"),
        (disk("vhdx"), "a VHDX disk image"),
        (disk("vpc"), "a VHD disk image"),
        (disk("vdi"), "a VDI disk image"),
        (r#"truncate -s 64M "$1"; /sbin/mkfs.ext4 -q "$1""#.into(), "an ext4 file system"),
        (r#"head -c 3M /dev/zero >"$1.raw"; tar -cf "$1" -C / ".$1.raw""#.into(), "a tar archive"),
        (archive("tar -cz -C /bin sh"), "a gzip archive"),
        (archive("tail -c +9 | xz -0"), "an xz archive"),
        (archive("tail -c +9 | zstd"), "a zstd archive"),
    ]
    .into_iter()
    .enumerate()
    {
        let path = folder.path().join(index.to_string());
        host(&make, &[&path, PROGRAM.as_ref()]);
        run("ps", &path).assert_error(cause);
    }
    Ok(())
}

/// The lab has no Windows, so these hold only the marks by which it is known.
#[test]
fn windows_is_named() -> Result {
    for (offset, mark, cause) in [
        (0, &b"PAGEDU64"[..], "a crash dump of Windows"),
        (0x2000, b"\xe9\x4d\x06\0\x01\0\0\0", "the memory of a Windows guest"),
    ] {
        let file = tempfile::NamedTempFile::new()?;
        File::set_len(file.as_file(), 64 << 20)?;
        file.as_file().write_all_at(mark, offset)?;
        run("ps", file.path()).assert_error(cause);
    }
    Ok(())
}
