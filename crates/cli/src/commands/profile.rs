use std::path::Path;

use exoscope::Guest;
use serde_json::json;

use crate::args::Target;
use crate::failure::{Failure, Status};
use crate::output::{self, Format, escaped, json};

/// LibVMI's name for each offset, with its structure and member.
const OFFSETS: [(&str, &str, &str); 5] = [
    ("linux_tasks", "task_struct", "tasks"),
    ("linux_mm", "task_struct", "mm"),
    ("linux_pid", "task_struct", "pid"),
    ("linux_name", "task_struct", "comm"),
    ("linux_pgd", "mm_struct", "pgd"),
];

#[derive(clap::Args)]
#[command(after_help = "For example: exoscope profile web-1 > symbols/linux/web-1.json")]
pub struct Args {
    #[command(flatten)]
    target: Target,

    /// Which description to print
    #[arg(long, value_enum, ignore_case = true, default_value = "isf")]
    format: Description,

    /// The path of the System.map, for the entry of libvmi.conf [default: /etc/libvmi/NAME.map]
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    sysmap: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Description {
    /// The symbol table of Volatility 3
    Isf,
    /// An entry for libvmi.conf
    Libvmi,
    /// The kernel's symbols, at the addresses that they were linked for
    SystemMap,
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    if args.sysmap.is_some() && args.format != Description::Libvmi {
        return Err(Failure::new(
            "--sysmap is only for --format libvmi",
            "leave it out, or add that",
        ));
    }
    super::on_guest(&args.target, |guest| {
        match (args.format, format) {
            (Description::Isf, _) => output::print(&guest.volatility_table()?)?,
            (Description::Libvmi, _) => {
                output::print(&entry(guest, args.sysmap.as_deref(), format)?)?
            }
            (Description::SystemMap, Format::Table) => output::print(&guest.system_map()?)?,
            (Description::SystemMap, Format::Json) => {
                json::print(guest.system_map()?.lines().map(|line| {
                    let mut words = line.split(' ');
                    let address = words.next().map(|digits| format!("0x{digits}"));
                    json!({"address": address, "type": words.next(), "name": words.next()})
                }))?;
            }
        }
        Ok(Status::Success)
    })
}

fn entry(guest: &mut Guest, sysmap: Option<&str>, format: Format) -> Result<String, Failure> {
    // LibVMI knows an image by the last part of its path.
    let name =
        Path::new(guest.name()).file_name().unwrap_or_default().to_string_lossy().into_owned();
    let sysmap = sysmap.map_or_else(|| format!("/etc/libvmi/{name}.map"), Into::into);
    let mut offsets = Vec::new();
    for (key, structure, member) in OFFSETS {
        offsets.push((key, guest.offset_of(structure, member)?));
    }
    if format == Format::Json {
        let offsets = offsets.into_iter().map(|(key, offset)| (key.to_owned(), json!(offset)));
        let entry = json!({"vm": name, "ostype": "Linux", "sysmap": sysmap});
        return Ok(json::line(&json::merge(entry, offsets.collect())));
    }
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./@".contains(letter);
    if let Some(word) =
        [&name, &sysmap].into_iter().find(|word| word.is_empty() || !word.chars().all(is_plain))
    {
        return Err(Failure::new(
            format!("libvmi.conf cannot hold \"{}\"", escaped(word)),
            "a name or path there has only letters, digits and -_./@; --json prints the offsets all the same",
        ));
    }
    let offsets: String =
        offsets.iter().map(|(key, offset)| format!("    {key} = {offset:#x};\n")).collect();
    Ok(format!("{name} {{\n    ostype = \"Linux\";\n    sysmap = \"{sysmap}\";\n{offsets}}}\n"))
}
