//! Lists the processes, modules and sockets of a guest, and the regions of its first process.
//!
//! `cargo run --example listings GUEST`

use exoscope::Guest;

fn main() -> exoscope::Result<()> {
    let mut guest = Guest::open(std::env::args_os().nth(1).unwrap_or_default())?;
    for process in guest.processes()?.rows {
        println!("process {} {}", process.pid, process.name);
    }
    for module in guest.modules()?.rows {
        println!("module {} {}", module.name, module.size);
    }
    for held in guest.sockets()?.rows {
        println!("socket {} {} {}", held.socket.protocol, held.socket.local, held.socket.state);
    }
    for region in guest.maps(Some(1))?.rows {
        println!("region {:08x}-{:08x}", region.start, region.end);
    }
    Ok(())
}
