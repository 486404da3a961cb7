//! The record that lies beside an image. Add to its fields; any other change needs a new version.

use std::path::Path;
use std::time::SystemTime;

use exoscope_linux::{GuestText, Kernel};
use exoscope_memory::{ReadPlan, Source};
use serde_json::json;

use super::Dump;

const VERSION: u32 = 1;

pub(super) fn text(dump: &Dump, image: &Path, source: &Source, kernel: Option<&Kernel>) -> String {
    // People print manifests, so no text in one may steer a terminal.
    let plain = |bytes: &[u8]| GuestText::from(bytes).to_string();
    let time =
        |time: SystemTime| jiff::Timestamp::try_from(time).ok().map(|time| format!("{time:.3}"));
    let facts = kernel.and_then(|kernel| {
        let facts = kernel.look(source, &mut ReadPlan::default(), |look| {
            let texts = [look.release(), look.banner(), look.hostname()];
            let booted = look.time().ok().and_then(|clock| time(clock.booted));
            (
                texts.map(|text| text.ok().map(|text| text.to_string())),
                booted,
                look.kaslr_offset().ok(),
            )
        });
        facts.ok()
    });
    let ([release, banner, hostname], boot_time, kaslr_offset) = facts.unwrap_or_default();
    let manifest = json!({
        "manifest_version": VERSION,
        "tool": concat!("exoscope ", env!("CARGO_PKG_VERSION")),
        "file": image.file_name().map(|name| plain(name.as_encoded_bytes())),
        "format": "elf",
        "sha256": dump.sha256,
        "size": dump.size,
        "memory_bytes": dump.memory_bytes,
        "unreadable_bytes": dump.unreadable_bytes,
        "host": plain(rustix::system::uname().nodename().to_bytes()),
        "vm": plain(dump.name.as_bytes()),
        "uuid": dump.uuid.as_ref().map(|uuid| plain(uuid.as_bytes())),
        "source": source.description,
        "kernel": release,
        "banner": banner,
        "hostname": hostname,
        "boot_time": boot_time,
        "kaslr_offset": kaslr_offset.map(|offset| format!("{offset:#x}")),
        "page_table": kernel.map(|kernel| format!("{:#x}", kernel.page_tables.root.0)),
        "started": time(dump.started),
        "finished": time(dump.finished),
        "paused": dump.paused,
        "pause_seconds": dump.pause.map(|pause| pause.as_secs_f64()),
        "warnings": dump.warnings,
    });
    format!("{manifest:#}\n")
}
