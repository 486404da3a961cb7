//! Rewrites `bpftool`'s JSON and `/proc/kallsyms` in Volatility's Intermediate Symbol Format.
//!
//! Volatility's own `dwarf2json` needs a debug package of 850 MB for each kernel.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

/// Where `_text` lies without KASLR.
const TEXT: u64 = 0xffff_ffff_8100_0000;
/// As many as Linux 5.10 has. Later kernels add to the end.
const TAINT_FLAGS: u64 = 18;

/// BTF has no type for a global variable. These are the ones that the plugins read as a structure.
const STRUCTURES: [(&str, &str); 14] = [
    ("bpf_kallsyms", "list_head"),
    ("ftrace_list_end", "ftrace_ops"),
    ("ftrace_mod_maps", "list_head"),
    ("ftrace_ops_trampoline_list", "list_head"),
    ("init_pid_ns", "pid_namespace"),
    ("init_task", "task_struct"),
    ("keyboard_notifier_list", "atomic_notifier_head"),
    ("mod_tree", "mod_tree_root"),
    ("modules", "list_head"),
    ("net_namespace_list", "list_head"),
    ("prog_idr", "idr"),
    ("socket_file_ops", "file_operations"),
    ("sockfs_dentry_operations", "dentry_operations"),
    ("tty_drivers", "list_head"),
];

struct Btf<'a>(&'a [Value]);

/// The banner is in base64, with its newline and its NUL.
pub(super) fn table(btf: &Value, kallsyms: &str, banner: &str) -> Result<Value> {
    let btf = Btf(btf["types"].as_array().context("bpftool gave no types")?);
    let base = |kind: &str, size: &Value, signed: bool| json!({"kind": kind, "size": size, "signed": signed, "endian": "little"});
    let mut table = json!({
        "metadata": {"format": "6.2.0", "producer": {"name": "exoscope-lab", "version": "1.0.0"}},
        "base_types": {"pointer": base("int", &json!(8), false), "void": base("void", &json!(0), false)},
        "user_types": {},
        "enums": {},
        "symbols": symbols(&btf, kallsyms)?,
    });
    table["symbols"]["linux_banner"]["constant_data"] = banner.into();
    // Of two types with one name, the first is kept.
    for item in btf.0.iter().rev() {
        let (name, size) = (name_of(item), &item["size"]);
        match item["kind"].as_str().unwrap_or_default() {
            "INT" => {
                let kind = if item["encoding"] == "BOOL" {
                    "bool"
                } else if size == 1 {
                    "char"
                } else {
                    "int"
                };
                table["base_types"][name] = base(kind, size, item["encoding"] == "SIGNED");
            }
            "FLOAT" => table["base_types"][name] = base("float", size, true),
            kind @ ("STRUCT" | "UNION") => {
                table["user_types"][name] =
                    json!({"kind": kind.to_lowercase(), "size": size, "fields": btf.fields(item)});
            }
            "ENUM" | "ENUM64" => {
                let constants: Map<_, _> = list(&item["values"])
                    .map(|value| (name_of(value), value["val"].clone()))
                    .collect();
                let base = match size.as_u64() {
                    Some(1) => "unsigned char",
                    Some(2) => "short unsigned int",
                    Some(8) => "long unsigned int",
                    _ => "unsigned int",
                };
                table["enums"][name] = json!({"size": size, "base": base, "constants": constants});
            }
            _ => {}
        }
    }
    // As dwarf2json does, a structure with no name of its own is also known by its typedef's.
    for item in btf.0.iter().filter(|item| item["kind"] == "TYPEDEF") {
        let target = btf.plain(&item["type_id"]);
        if target["name"] == "(anon)"
            && let Some(layout) = table["user_types"].get(name_of(target))
        {
            table["user_types"][name_of(item)] = layout.clone();
        }
    }
    Ok(table)
}

fn symbols(btf: &Btf<'_>, kallsyms: &str) -> Result<Value> {
    let parse = |line: &str| {
        let (address, rest) = line.split_once(' ')?;
        Some((rest.get(2..)?.to_owned(), u64::from_str_radix(address, 16).ok()?))
    };
    let all: Vec<(String, u64)> = kallsyms.lines().filter_map(parse).collect();
    let address = |wanted: &str| {
        all.iter()
            .find(|(name, _)| name == wanted)
            .map(|symbol| symbol.1)
            .context(wanted.to_owned())
    };
    let shift = address("_text")? - TEXT;
    // The symbols of per-CPU data are offsets, which KASLR leaves alone.
    let entry = |(name, at): &(String, u64)| {
        (name.clone(), json!({"address": if *at < TEXT { *at } else { at - shift }}))
    };
    let mut symbols: Map<_, _> = all.iter().rev().map(entry).collect();

    let structure = |name: &str| json!({"kind": "struct", "name": name});
    let pointer = |name: &str| json!({"kind": "pointer", "subtype": structure(name)});
    let base = |name: &str| json!({"kind": "base", "name": name});
    let array = |count: u64, of: Value| json!({"kind": "array", "count": count, "subtype": of});
    // Before Linux 6.13, the type of `tk_core` has no name.
    let timekeeper = btf
        .0
        .iter()
        .find(|item| item["name"] == "(anon)" && item["members"][1]["name"] == "timekeeper");
    let others = [
        ("_text", base("char")),
        ("_etext", base("char")),
        ("__start___tracepoints_ptrs", array(0, base("int"))),
        ("ftrace_ops_list", pointer("ftrace_ops")),
        ("idt_table", array(256, structure("gate_struct"))),
        ("module_kset", pointer("kset")),
        ("taint_flags", array(TAINT_FLAGS, structure("taint_flag"))),
        ("tk_core", structure(&timekeeper.map_or("tk_data".into(), name_of))),
        ("vmemmap_base", base("long unsigned int")),
    ];
    for (name, of) in STRUCTURES.map(|(name, of)| (name, structure(of))).into_iter().chain(others) {
        if let Some(symbol) = symbols.get_mut(name) {
            symbol["type"] = of;
        }
    }
    for (_, symbol) in symbols.iter_mut().filter(|(name, _)| name.ends_with("_seq_ops")) {
        symbol["type"] = structure("seq_operations");
    }
    Ok(symbols.into())
}

impl Btf<'_> {
    /// The type of this id, less its typedefs and qualifiers. Null is `void`.
    fn plain(&self, id: &Value) -> &Value {
        let item = id
            .as_u64()
            .and_then(|id| self.0.get((id as usize).checked_sub(1)?))
            .unwrap_or(&Value::Null);
        match item["kind"].as_str() {
            Some("TYPEDEF" | "CONST" | "VOLATILE" | "RESTRICT" | "TYPE_TAG") => {
                self.plain(&item["type_id"])
            }
            _ => item,
        }
    }

    fn describe(&self, id: &Value) -> Value {
        let item = self.plain(id);
        let named = |kind: &str| json!({"kind": kind, "name": name_of(item)});
        match item["kind"].as_str() {
            Some("INT" | "FLOAT") => named("base"),
            Some("STRUCT") => named("struct"),
            Some("UNION") => named("union"),
            Some("FWD") => named(item["fwd_kind"].as_str().unwrap_or("struct")),
            Some("ENUM" | "ENUM64") => named("enum"),
            Some("PTR") => json!({"kind": "pointer", "subtype": self.describe(&item["type_id"])}),
            Some("ARRAY") => {
                json!({"kind": "array", "count": item["nr_elems"], "subtype": self.describe(&item["type_id"])})
            }
            Some("FUNC_PROTO") => json!({"kind": "function"}),
            _ => json!({"kind": "base", "name": "void"}),
        }
    }

    fn fields(&self, aggregate: &Value) -> Map<String, Value> {
        let field = |(index, member): (usize, &Value)| {
            let (bits, of) =
                (member["bits_offset"].as_u64().unwrap_or(0), self.describe(&member["type_id"]));
            let mut field = match member["bitfield_size"].as_u64() {
                None => json!({"offset": bits / 8, "type": of}),
                Some(length) => {
                    let unit = self.plain(&member["type_id"])["size"].as_u64().unwrap_or(1);
                    let of = json!({"kind": "bitfield", "bit_position": bits % (8 * unit), "bit_length": length, "type": of});
                    json!({"offset": bits / (8 * unit) * unit, "type": of})
                }
            };
            if member["name"] != "(anon)" {
                return (name_of(member), field);
            }
            field["anonymous"] = self.plain(&member["type_id"]).get("members").is_some().into();
            (format!("unnamed_field_{index}"), field)
        };
        list(&aggregate["members"]).enumerate().map(field).collect()
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn name_of(item: &Value) -> String {
    match item["name"].as_str() {
        Some("(anon)") | None => format!("unnamed_{}", item["id"]),
        Some(name) => name.into(),
    }
}
