//! Looks up a symbol, reads each kind of memory, and walks the kernel's structures by name.
//!
//! `cargo run --example structures GUEST`

use exoscope::{Guest, Space};

fn main() -> exoscope::Result<()> {
    let mut guest = Guest::open(std::env::args_os().nth(1).unwrap_or_default())?;
    let banner = guest.symbol("linux_banner")?;
    let physical = guest.translate(Space::Kernel, banner)?;
    println!("banner {banner:x} {}", guest.read_text(Space::Physical, physical, 13)?);

    // The list holds still until this is dropped.
    let _pause = guest.pause()?;
    let idle = guest.variable("init_task")?;
    let head = guest.member(idle, "tasks")?;
    for task in guest.list(head, "task_struct", "tasks")?.rows {
        let [pid, memory] = [guest.member(task, "pid")?, guest.member(task, "mm")?];
        // A kernel thread has none.
        if guest.integer(memory)? != 0 {
            let (pid, start) = (guest.integer(pid)? as u32, guest.member(memory, "arg_start")?);
            let start = guest.integer(start)? as u64;
            println!("program {pid} {}", guest.read_text(Space::Process(pid), start, 256)?);
        }
    }
    Ok(())
}
