//! Checks a guest once, hooks one of its kernel's functions, and watches it until a module is loaded.
//!
//! `cargo run --example events GUEST`

use exoscope::{Breakpoints, Event, Guest, Site, Watch};

fn main() -> exoscope::Result<()> {
    let target = std::env::args_os().nth(1).unwrap_or_default();
    println!("{} findings", Guest::open(&target)?.check()?.findings.len());

    let breakpoints = Breakpoints::attach(&target, &Default::default())?;
    let hook = breakpoints.set(Site::Function("do_init_module".into()), |hit| {
        println!("{} starts a module", hit.caller().unwrap_or_default().name());
    })?;
    let mut watch = Watch::open(&target, &Default::default())?;
    while let Some(wait) = watch.until_next_sweep() {
        std::thread::sleep(wait);
        for event in watch.sweep()? {
            match event {
                Event::Attached { .. } => println!("watching"),
                Event::ModuleLoad(module) => {
                    println!("{} is loaded", module.name);
                    drop(hook);
                    return breakpoints.detach();
                }
                _ => {}
            }
        }
    }
    Ok(())
}
