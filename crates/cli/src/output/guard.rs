//! The records that only a guard has, as fields and as words.

use exoscope::{Counts, FileUse, Unscanned};
use serde_json::{Value, json};

use super::{escaped, json};

pub fn unscanned(Unscanned { used, reason, .. }: &Unscanned) -> (Value, String) {
    let FileUse { caller, path, size, purpose, denied, .. } = used;
    let (pid, name, action) =
        (caller.pid, caller.name(), if *denied { "denied" } else { "allowed" });
    let fields = json!({
        "path": json::text(path),
        "pid": pid,
        "name": json::text(&name),
        "uid": caller.uid,
        "size": size,
        "access": purpose.to_string(),
        "action": action,
        "reason": reason,
    });
    (fields, format!("pid {pid} ({name})  {purpose} {path}  {action}: {}", escaped(reason)))
}

pub fn totals(counts: &Counts) -> (Value, String) {
    let Counts { hits, uses, reads, bytes, scans, matches, unscanned, denied, .. } = counts;
    let fields = json!({
        "hits": hits,
        "uses": uses,
        "reads": reads,
        "bytes": bytes,
        "scans": scans,
        "matches": matches,
        "unscanned": unscanned,
        "denied": denied,
    });
    let words = format!(
        "uses of files: {uses}, read: {reads}, scanned: {scans}, matches: {matches}, unscanned: {unscanned}, denied: {denied}"
    );
    (fields, words)
}
